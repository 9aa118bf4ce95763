"""An operation in flight."""

import threading
import time

from ferrule import _native
from ferrule._errors import Error, OutcomeUnknown
from ferrule._options import Seconds, milliseconds
from ferrule._records import Report


class Pending:
    """Keeps its arrays alive; leave them alone until `wait` has returned. Dropping it waits.

    Any thread may wait, any number of times. Work that is queued behind a stream-ordered call may
    use its device arrays without any wait, but the `Pending` must be kept, or the host would block.
    """

    __slots__ = ("__weakref__", "_lock", "_operation", "_outcome", "_member")

    def __init__(self, operation: _native.Operation, member: _native.Member) -> None:
        self._operation = operation
        self._member = member  # Dropping the last reference to it would close it.
        self._lock = threading.Lock()
        self._outcome: Report | Error | None = None

    def ready(self, timeout: Seconds = 0) -> bool:
        """Whether the outcome is known, after waiting that long for it. The operation goes on."""
        if self._outcome is not None:
            return True
        left_ms = max(milliseconds("timeout", timeout), 0)
        if not self._lock.acquire(blocking=False):
            start = time.monotonic()
            if not self._lock.acquire(timeout=min(left_ms / 1000, threading.TIMEOUT_MAX)):
                return False
            left_ms -= int((time.monotonic() - start) * 1000)
        try:
            return self._operation.ready(left_ms)
        finally:
            self._lock.release()

    def wait(self) -> Report:
        """Raises `ferrule.Error` if it failed. Ctrl-C aborts the communicator."""
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = self._operation.wait()
                except Error as error:
                    # A copy, since its traceback would keep the caller's frames alive.
                    self._outcome = type(error)(*error.args)
                    raise
                except BaseException:
                    self._outcome = OutcomeUnknown("the wait for this operation was interrupted")
                    raise
        if isinstance(self._outcome, Error):
            raise type(self._outcome)(*self._outcome.args)
        return self._outcome
