"""Runs a churn.py, and checks that its survivors end with one model."""

import re
import subprocess
import sys


def accuracy(script, build, flags, survivors):
    """In percent. `build` is the folder whose bin/ has the master and the trainer."""
    done = subprocess.run(
        [sys.executable, script, "--build", build, *flags.split()],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = re.findall(r"^(\w): test accuracy (.*)%, hash (\w+)$", done.stdout, re.MULTILINE)
    assert "".join(name for name, _, _ in results) == survivors, done.stdout
    assert len({hash_ for _, _, hash_ in results}) == 1, done.stdout
    if survivors == "ABD":
        assert "2 peers" in done.stdout, done.stdout
        assert re.search(r"D: caught up to step [1-9]", done.stdout), done.stdout
    return float(results[0][1])
