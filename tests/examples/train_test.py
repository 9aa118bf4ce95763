"""The example trainer, on the real data, with and without churn."""

import gzip
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from churn_run import accuracy

PROGRAMS = Path(os.environ["PROGRAMS"])
CHURN = Path(__file__).parents[2] / "examples/churn.py"


class Train(unittest.TestCase):
    def check(self, flags):
        disturbed = accuracy(CHURN, PROGRAMS.parent, flags, "ABD")
        self.assertGreaterEqual(disturbed, 85)
        undisturbed = accuracy(CHURN, PROGRAMS.parent, flags + " --undisturbed", "ABC")
        self.assertAlmostEqual(disturbed, undisturbed, delta=1)

    def test_averaging(self):
        self.check("")

    def test_diloco(self):
        self.check("--diloco 20 --quantize INT8")

    def test_bad_data(self):
        with tempfile.TemporaryDirectory() as folder:
            images = Path(folder, "train-images-idx3-ubyte.gz")
            for cause in ("cannot open", "cut short"):
                done = subprocess.run(
                    [PROGRAMS / "example-train", "--data", folder],
                    capture_output=True,
                    text=True,
                    check=False,
                )
                self.assertEqual(done.returncode, 1)
                self.assertIn(cause, done.stderr)
                self.assertIn(str(images), done.stderr)
                images.write_bytes(gzip.compress(bytes([0, 0, 8, 3, 0, 0, 0, 9]) + bytes(100)))


if __name__ == "__main__":
    unittest.main()
