"""For tests in the lab. Unlike `support`, it leaves the environment of a lab's programs alone."""

import sys
from pathlib import Path

# ./dev makes its virtual environments in the build folder.
PROGRAMS = Path(sys.prefix).resolve().parent / "bin"
