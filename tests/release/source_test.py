"""C++ and C that was written for a release builds against this build, unchanged, and runs."""

import os
import tempfile
import unittest
from pathlib import Path

import releases
from churn_run import accuracy
from programs import build_manual, run_in_pairs

# The examples' own CMakeLists.txt expects these of the project around it.
EXAMPLES = """
find_package(CLI11 REQUIRED)
function(ferrule_parses_flags)
endfunction()
add_subdirectory(source/examples)
"""


class Source(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.source = releases.find(os.environ["RELEASE"]).unpack(self.folder / "source")

    def test_its_manual_and_its_examples(self):
        prefix = self.folder / "prefix"
        programs = build_manual(self.source, self.folder, EXAMPLES)
        run_in_pairs([*programs, prefix / "bin/example-average"])
        churn = self.source / "examples/churn.py"
        self.assertGreaterEqual(accuracy(churn, prefix, "--diloco 20 --quantize INT8", "ABD"), 85)

    def test_its_surface_is_still_promised(self):
        """The tests of the surface hold the code to this list, but anyone can edit the list."""
        then, now = (
            set((root / "tests/api/surface.txt").read_text().splitlines())
            for root in (self.source, releases.ROOT)
        )
        self.assertEqual([line for line in sorted(then - now) if "wire_version" not in line], [])


if __name__ == "__main__":
    unittest.main()
