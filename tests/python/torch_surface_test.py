import subprocess
import sys
from pathlib import Path


def test_the_promised_surface_is_there():
    subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "api/surface.py", "check", "python"],
        check=True,
    )
