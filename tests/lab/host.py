"""Tests on one host of their own: a network and a mount namespace, with loopback alone."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

from lab import Unavailable, checked_unshare
from support import PROGRAMS, SKIPPED, TIMEOUT_S

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
MASTER = ["ferrule", "master", "--quiet", "--founding-delay=0", "--insecure"]


def quirk(name: str) -> dict[str, str]:
    """The environment that gives a program one of the quirks in quirks.cpp."""
    return {"LD_PRELOAD": str(PROGRAMS / "libferrule-lab-quirks.so"), "QUIRK": name}


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


class HostTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.new_host()

    def new_host(self) -> None:
        self.assertEqual(ctypes.CDLL(None).unshare(CLONE_NEWNS | CLONE_NEWNET), 0)
        shell("mount --make-rprivate /; ip link set lo up")
        self.environment = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}

    def start(self, *command: object) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [str(word) for word in command],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def start_master(self, *command: object) -> subprocess.Popen[str]:
        """Returns once it listens."""
        master = self.start(*command)
        self.assertIn("listening on", master.stdout.readline())
        return master

    def join(self, master: str, *flags: str) -> tuple[subprocess.Popen[str], Any]:
        """A peer with the default options, and its answer to the join."""
        peer = self.start("ferrule-lab-peer", "--master", master, *flags)
        return peer, json.loads(peer.stdout.readline())

    def finish(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=TIMEOUT_S
        )

    def succeed(self, *command: str) -> str:
        result = self.finish(*command)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout


def main() -> None:
    """Runs the tests as the first process of a PID namespace, whose end takes all others along."""
    if os.environ.pop("UNSHARED", None):
        unittest.main()
    try:
        unshare = [*checked_unshare(), "--mount-proc"]
        if subprocess.run([*unshare, "true"]).returncode != 0:
            raise Unavailable("these tests need a mount namespace")
    except Unavailable as error:
        print(f"Skipped: {error}")
        sys.exit(SKIPPED)
    os.execvpe("unshare", [*unshare, *sys.orig_argv], os.environ | {"UNSHARED": "1"})
