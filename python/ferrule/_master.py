"""The master, inside a Python process."""

from typing import Self, Unpack

from ferrule import _native
from ferrule._options import MasterOptions, for_native


class Master:
    """Serves on a thread of its own until it is closed. Port 0 takes any free port."""

    def __init__(self, listen: str = "127.0.0.1:48148", **options: Unpack[MasterOptions]) -> None:
        server = _native.Master.start(for_native({"listen": listen, **options}))
        self._server: _native.Master | None = server
        self.address = server.address()

    @property
    def peers(self) -> int:
        """How many are connected, as members or waiting to be admitted."""
        server = self._server
        return 0 if server is None else server.peers()

    def close(self) -> None:
        self._server = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
