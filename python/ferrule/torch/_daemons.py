"""Holds up the exit for the daemon threads that the end of a group has woken from a call.

Such a thread is on its way out through PyTorch's C++. An interpreter that shuts down ends it there
by an unwinding that aborts the process.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# A thread may also catch its error and live on, so the wait for its end is short.
_PATIENCE_S = 2

_deadlines: dict[int, float] = {}  # By thread.


@contextmanager
def waking(threads: Iterable[int]) -> Iterator[None]:
    """Goes around a step that makes the calls of those threads fail."""
    yield
    _deadlines.update(dict.fromkeys(threads, time.monotonic() + _PATIENCE_S))


def await_woken() -> None:
    for thread in threading.enumerate():
        # A dummy stands for a thread that Python did not start, and cannot be joined.
        is_joinable = not isinstance(thread, threading._DummyThread)
        if thread.daemon and is_joinable and thread.ident in _deadlines:
            thread.join(max(_deadlines[thread.ident] - time.monotonic(), 0))
