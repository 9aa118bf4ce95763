"""The `ferrule` command, which the wheel carries."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).with_name("bin") / "ferrule", ["ferrule", *sys.argv[1:]])


if __name__ == "__main__":
    main()
