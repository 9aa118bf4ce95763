"""A call in flight, as PyTorch sees it, and the order among calls that share memory."""

import math
import os
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

import ferrule
from ferrule.torch._staging import Staging

if TYPE_CHECKING:
    from ferrule.torch._fixed_group import FixedGroup

# The address of the storage, the first byte in it and the one after the last, and whether they are
# written.
Extent = tuple[int, int, int, bool]

# By storage. Ferrule refuses a call on memory that is still lent, where PyTorch's users expect it
# to run behind the earlier one.
users_of: dict[int, dict["Work", None]] = {}
_users_lock = threading.Lock()
os.register_at_fork(after_in_child=users_of.clear)


def extents_of(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> list[Extent]:
    extents = []
    for tensors, written in ((reads, False), (writes, True)):
        for tensor in tensors:
            if tensor.layout == torch.strided:
                start = tensor.data_ptr()
                storage = start - int(tensor.storage_offset()) * tensor.element_size()
                end = start + tensor.nbytes if tensor.is_contiguous() else 1 << 64
                extents.append((storage, start, end, written))
    return extents


def await_earlier_users(extents: list[Extent]) -> None:
    for storage, start, end, written in extents:
        for work in tuple(users_of.get(storage, ())):
            if any(
                (written or other_written) and other == storage and start < last and first < end
                for other, first, last, other_written in work.extents
            ):
                work.finish()


class Done(dist.Work):
    """Of a blocking call on the host that has succeeded."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._output = output

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return [self._output]

    def get_future(self) -> "torch.futures.Future[Any]":
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future


class Work(dist.Work):
    def __init__(
        self,
        group: "FixedGroup",
        pendings: list[ferrule.Pending],
        staging: Staging,
        extents: list[Extent],
        outputs: Sequence[Tensor],
        is_message: bool,
    ) -> None:
        super().__init__()
        self.extents = extents
        self.is_message = is_message
        self._group = group
        self._pendings = pendings
        self._staging = staging
        self._outputs = list(outputs)
        self._lock = threading.RLock()
        self._is_finishing = self._finished = False
        self._failure: Exception | None = None
        self._source = -1
        with _users_lock:
            for extent in extents:
                users_of.setdefault(extent[0], {})[self] = None

    def finish(self) -> None:
        """Waits, and keeps a failure for `wait`."""
        with self._lock:
            # A signal handler that closes the group comes here from inside this very wait.
            if self._finished or self._is_finishing:
                return
            self._is_finishing = True
            try:
                self._finish()
            finally:
                self._is_finishing = False

    def _finish(self) -> None:
        for pending in self._pendings:
            try:
                self._source = self._group.conclude(pending).source
            except ferrule.Error as error:
                self._failure = self._failure or error.with_traceback(None)
        try:
            if self._failure is None:
                self._staging.copy_back()
        except RuntimeError as error:
            self._failure = error
        with _users_lock:
            for storage in {extent[0] for extent in self.extents}:
                users = users_of.get(storage, {})
                users.pop(self, None)
                if not users:
                    users_of.pop(storage, None)
        self._finished = True
        self._group.forget(self)

    def is_completed(self) -> bool:
        if not all(pending.ready() for pending in self._pendings):
            return False
        self.finish()
        return self._finished

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else math.inf
        if 0 < seconds < math.inf and not self._pendings[-1].ready(seconds):
            raise ferrule.Timeout(f"the operation did not end in {seconds:g} s, and goes on")
        self.finish()
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args)
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return self.is_completed() and self._failure is None

    def exception(self) -> Exception | None:
        return self._failure if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        return self._source

    _source_rank = source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        devices: list[Any] = list({tensor.device for tensor in self._outputs if tensor.is_cuda})
        finished: torch.futures.Future[None] = torch.futures.Future(devices=devices)
        # Only an exception from a callback reaches C++ as a failure. `set_exception` crashes DDP.
        future = finished.then(lambda _: self.result())
        self._group.when_finished(self, lambda: finished.set_result(None))
        return future
