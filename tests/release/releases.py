"""The releases whose promises are kept, and where their files are."""

import os
import subprocess
import unittest
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Release(NamedTuple):
    commit: str
    same_wire: bool
    """Whether its programs can be in one run with those of this tree."""

    @property
    def fixtures(self):
        """What its own build made. Nothing in there is ever recorded again."""
        return Path(__file__).with_name("fixtures") / self.commit

    def unpack(self, folder):
        """Writes its sources into that folder, and returns the folder."""
        command = ["git", "-C", ROOT, "archive", self.commit]
        try:
            archive = subprocess.run(command, capture_output=True, check=True).stdout
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", b"git is not installed").decode().strip()
            problem = f"release {self.commit} needs a git checkout with its history: {cause}"
            if os.environ.get("CI") == "true":
                raise AssertionError(problem) from None
            raise unittest.SkipTest(problem) from None
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return folder


RELEASES = [
    Release("da9c693", same_wire=False),
]


def find(commit):
    [release] = (each for each in RELEASES if each.commit == commit)
    return release


if __name__ == "__main__":
    print(*(release.commit for release in RELEASES), sep=";", end="")
