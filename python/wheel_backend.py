"""scikit-build-core, followed by auditwheel, so that every wheel carries its native libraries."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as repaired:
        name = build.build_wheel(plain, config_settings)
        repair = ["auditwheel", "repair", "--only-plat", "--wheel-dir", repaired]
        subprocess.run([sys.executable, "-m", *repair, Path(plain, name)], check=True)
        [wheel] = Path(repaired).iterdir()
        Path(wheel_directory, wheel.name).write_bytes(wheel.read_bytes())
        return wheel.name
