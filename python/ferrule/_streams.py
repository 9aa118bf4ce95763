"""The CUDA stream of a call, and batches of calls that are ordered on streams."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

from ferrule import _native
from ferrule._errors import InvalidArgument
from ferrule._memory import FOREIGN_DEVICE, Lent

# A stream of PyTorch or CuPy, any with `__cuda_stream__`, or the handle of one as an integer.
Stream: TypeAlias = Any

# CUDA's other handle for the default stream, which is 0 to PyTorch.
_LEGACY_STREAM = 1


class _ThreadState(threading.local):
    open_batches = 0


_thread = _ThreadState()


def is_in_stream_batch() -> bool:
    return _thread.open_batches > 0


@contextlib.contextmanager
def stream_batch() -> Iterator[None]:
    """In here, this thread's stream-ordered calls run side by side, and not one behind the other.

    They all read their inputs before any writes its output. Batches nest, and the outermost counts.
    """
    _native.begin_stream_batch()
    _thread.open_batches += 1
    try:
        yield
    finally:
        _thread.open_batches -= 1
        _native.end_stream_batch()


def _handle_of(stream: Stream) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise InvalidArgument(f"the stream is {stream!r}, and not a CUDA stream or its handle")
    return 0 if handle == _LEGACY_STREAM else handle


def _stream_of(on_device: list[Lent]) -> int:
    """Tensors are on PyTorch's current stream, and other arrays on the one that they name."""
    streams = [
        lent[4].__cuda_array_interface__.get("stream")
        for lent in on_device
        if lent[3] is FOREIGN_DEVICE
    ]
    if device := next((lent[3] for lent in on_device if lent[3] is not FOREIGN_DEVICE), None):
        streams.append(sys.modules["torch"].cuda.current_stream(device).cuda_stream)
    handles = {_handle_of(stream) for stream in streams if stream is not None}
    if len(handles) > 1:
        raise InvalidArgument(
            "the arrays are on different CUDA streams; make one of those wait for the others, "
            "and pass it as `stream`"
        )
    return handles.pop() if handles else 0


def add_stream(options: dict[str, Any], *lents: Lent | None) -> None:
    """Puts the handle of the stream in the options, unless all arrays are on the host."""
    given = _handle_of(options.pop("stream")) if "stream" in options else None
    if on_device := [lent for lent in lents if lent is not None and lent[3] is not None]:
        options["stream"] = _stream_of(on_device) if given is None else given
