"""OpenMPI in the lab."""

import json
import subprocess
import tempfile
from pathlib import Path

from lab import Shape, output_of
from openmpi import start_mpirun
from support import MIB, PROGRAMS, TIMEOUT_S, LabTest, main


class OpenMpi(LabTest):
    def test_ranks_on_their_hosts(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        lab = self.lab(["a", "b", "launcher"])
        link = lab.link("a", "b", Shape(delay_ms=10))
        command = [PROGRAMS / "ferrule-bench-mpi", "all_reduce", "-b", MIB, "-e", MIB, "--in-place"]
        command += ["--same-clock", "-w", 0, "-n", 1, "-J", folder / "results.json"]
        job = start_mpirun(lab, "launcher", "ab", command, folder, {}, stdout=subprocess.PIPE)
        output_of(job, TIMEOUT_S)
        [result] = json.loads((folder / "results.json").read_text())["results"]
        self.assertEqual(result["in_place"]["wrong"], 0)
        # Shared memory would have taken less time, and left the link idle.
        self.assertGreaterEqual(result["in_place"]["time_us"], 10_000)
        self.assertGreaterEqual(link.carried_bytes(), 4 * MIB)


if __name__ == "__main__":
    main()
