"""The kit from end to end, on the mock and through an ssh that stays on this machine. BUILD names
the build folder."""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["BUILD"])
HERE = Path(__file__).resolve().parent
SMALL = ["--size", "1M", "--rounds", "1", "--cases", "capture", "--filter", "Device.AForkedChild*"]

# The far end is this machine, with the mock as its driver.
SSH = f"""test "$1 $2" = "-- gpu-host" || exit 255
LD_LIBRARY_PATH='{BUILD}/lib/mock' exec sh -c "$3"
"""
# The real tool needs a real driver. This one drops its four flags, and runs the program.
SANITIZER = 'shift 4 && exec "$@"'


def outcomes(done: subprocess.CompletedProcess[str]) -> dict[str, str]:
    summary = done.stdout.partition("== Summary")[2]
    return dict(re.findall(r"^(\S+) +(passed|failed|not run)", summary, re.MULTILINE))


class Kit(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(suffix=" kit")))
        for name in ("bin", "lib"):
            (self.folder / name).symlink_to(BUILD / name)
        for name in ("tools", "far"):
            (self.folder / name).mkdir()
        self.kit = self.folder / "gpu-kit"
        self.add_tool("ssh", SSH)
        self.add_tool("compute-sanitizer", SANITIZER)
        self.add_tool("python3", "exit 1")

    def add_tool(self, name: str, script: str) -> None:
        tool = self.folder / "tools" / name
        tool.write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)

    def call(self, *command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
        path = f"{self.folder / 'tools'}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "TMPDIR": str(self.folder / "far")} | variables
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=120, check=False
        )

    def pack(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return self.call(HERE.parent / "pack", "--bare", "--build", self.folder, *arguments)

    def run_kit(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        mock = str(BUILD / "lib/mock")
        return self.call(self.kit / "run", *SMALL, *arguments, LD_LIBRARY_PATH=mock, **variables)

    def test_one_command_packs_runs_and_fetches_the_logs(self) -> None:
        # Ferrule's library stands in for NVIDIA's, which cannot run on the mock.
        done = self.pack("--nccl", BUILD / "lib/nccl/libnccl.so.2", "gpu-host", *SMALL)
        passed = ["tests", "nccl", "sanitizer/tests", "sanitizer/nccl"]
        passed += ["bench/ferrule", "bench/libnccl", "bench/nvidia"]
        expected = dict.fromkeys(passed, "passed") | {"python": "not run"}
        self.assertEqual(
            (outcomes(done), done.returncode), (expected, 3), done.stdout + done.stderr
        )
        self.assertEqual(len(re.findall(r"(met|MISSED), at", done.stdout)), 4)
        self.assertIn("says nothing about a GPU", (self.kit / "logs/summary.txt").read_text())
        self.assertEqual(list((self.folder / "far").iterdir()), [])
        self.assertEqual(list(self.kit.rglob("libcuda*")), [])

    def test_only_a_step_that_has_run_can_pass(self) -> None:
        self.assertEqual(self.pack().returncode, 0)
        done = self.run_kit(" Tests ", "--carried-libc")
        self.assertEqual((outcomes(done), done.returncode), ({"tests": "passed"}, 0))

        done = self.run_kit(CUDA_VISIBLE_DEVICES="")
        self.assertEqual((list(outcomes(done).values()), done.returncode), (["not run"] * 5, 3))
        self.assertIn("no CUDA-capable device", done.stdout)

        self.add_tool("compute-sanitizer", "echo '========= Error: Device not supported'")
        done = self.run_kit("tests", "sanitizer", "--filter", "NoSuchTest.*")
        self.assertEqual((list(outcomes(done).values()), done.returncode), (["not run"] * 3, 3))

        self.add_tool("compute-sanitizer", "exec sleep 60")
        shutil.copy("/bin/false", self.kit / "bin/ferrule_nccl_tests")
        done = self.run_kit("sanitizer", "--limit", "3")
        self.assertEqual(list(outcomes(done).values()), ["failed"] * 2)
        self.assertIn("it was killed", done.stdout)
        done = self.run_kit("nccl", "tests")
        expected = {"nccl": "failed", "tests": "passed"}
        self.assertEqual((outcomes(done), done.returncode), (expected, 1))

    def test_bad_input_is_named(self) -> None:
        for done, cause in [
            (self.pack("--nccl", "nowhere.so"), "no file nowhere.so"),
            (self.pack("--build", self.folder / "far"), "not a build folder"),
            (self.pack("--python"), "--python needs a value"),
            (self.call(HERE / "run", "--rounds", "0"), "--rounds needs a whole number"),
            (self.call(HERE / "run", "benchmark"), "'benchmark' is neither"),
        ]:
            self.assertEqual(done.returncode, 2)
            self.assertIn(cause, done.stderr)

    def test_the_verdict_takes_medians_the_worse_placement_and_the_best_rival(self) -> None:
        times = self.folder / "times"
        times.write_text(
            "host 900 900\nstaged 1000 5000\nordered 1000 1200\n"
            "nvidia-a 800 3000\nnvidia-b 2000 2000\n"
            "host 900 900\nstaged 1000 1000\nhost 90 90\nstaged 1000 999\n"
        )
        settings = ["-v", "size=256M", "-v", "peers=2", "-v", "devices=1"]
        verdict = self.call("awk", "-f", HERE / "verdict.awk", *settings, times).stdout
        self.assertEqual(
            re.findall(r"(?:met|MISSED), at [\d.]+%|not measured", verdict),
            ["met, at 90.0%", "MISSED, at 75.0%", "MISSED, at 80.0%", "not measured"],
        )
        self.assertIn("Peers shared a GPU", verdict)


if __name__ == "__main__":
    unittest.main()
