"""A call in flight, as PyTorch sees it, and the order among calls that share memory."""

import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import ferrule
from ferrule.torch import _cuda
from ferrule.torch._extents import conflict, extents_of
from ferrule.torch._order import Line
from ferrule.torch._staging import Staging
from ferrule.torch._threads import Task

# Stages the tensors of a call, and starts Ferrule's operations for it.
Begin = Callable[[Staging], list[ferrule.Pending]]

# By storage. Ferrule refuses a call on memory that is still lent, where PyTorch's users expect it
# to run behind the earlier one.
users_of: dict[int, dict["Work", None]] = {}
_users_lock = threading.Lock()
os.register_at_fork(after_in_child=users_of.clear)
_numbers = itertools.count()


def is_only_being_sent(tensor: Tensor) -> bool:
    if not users_of or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_sparse:
        return False
    users = tuple(users_of.get(tensor.untyped_storage().data_ptr(), ()))
    return {work.name for work in users} == {"send"}


class Done(dist.Work):
    """Of a call that has succeeded already."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return list(self._outputs)

    def get_future(self) -> "torch.futures.Future[Any]":
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future


class WorkOwner(Protocol):
    """What a `Work` needs of the group that has started it."""

    @property
    def timeout(self) -> timedelta:
        """How long a wait for a message may last."""

    def conclude(self, pending: ferrule.Pending) -> ferrule.Report:
        """Waits for the operation, and raises its failure."""

    def raise_failure(self) -> None:
        """Raises if a stream-ordered call has failed, since nobody may ever wait for that one."""

    def expire(self, pending: ferrule.Pending) -> None:
        """Makes a message time out now, unless it has ended."""

    def forget(self, work: "Work") -> None:
        """The work has finished, so the group need not finish it when it closes."""

    def complete_later(
        self, work: "Work", future: "torch.futures.Future[Any]", complete: Task, in_line: bool
    ) -> None:
        """Has the future completed once the work has ended."""


class Work(dist.Work):
    def __init__(
        self,
        group: WorkOwner,
        name: str,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
    ) -> None:
        super().__init__()
        self.name = name
        self.is_message = name in ("send", "recv", "send_and_recv")
        self.on_finished: Callable[[], None] | None = None
        self.is_awaited = False  # Whether the program has called `wait`.
        self._group = group
        self._number = next(_numbers)
        self._extents = extents_of(reads, writes)
        self._staging = Staging(reduces="reduce" in name)
        self._outputs = list(writes)
        self._pendings: list[ferrule.Pending] | None = None  # Until it has begun.
        self._deferral: tuple[Line, threading.Event] | None = None
        self._lock = threading.Lock()
        self._finished = False
        self._waiters: list[int] = []  # The threads that are inside a wait for it.
        self._open_futures: list[None] = []  # A list, since threads add and remove at once.
        self._failure: Exception | None = None
        self._source = -1
        self._registered: list[Tensor] = []

    def register(self) -> None:
        """Lets compiled code wait for it by its outputs, as PyTorch's own process groups do."""
        self._registered = list(self._outputs)
        for tensor in self._registered:
            torch._C._distributed_c10d._register_work(tensor, self)

    def begin(self, begin: Begin) -> None:
        """Raises if the call is refused."""
        self._await_earlier_users()
        self._pendings = begin(self._staging)
        self._claim_memory()

    def enter(self, line: Line, begin: Begin, inputs: Sequence[Tensor], is_slow: bool) -> None:
        """Begins in its place among the collectives. If that is later, `wait` raises a refusal."""
        if line.is_clear() and not is_slow:
            return self.begin(begin)
        stream = _cuda.current_stream(_cuda.first_device([*self._outputs, *inputs]))
        begun = threading.Event()

        def begin_later() -> None:
            self._begin_later(begin, stream)
            begun.set()

        if (holder := line.enter(begin_later, is_slow)) is not None:
            self._deferral = holder, begun
            return self._claim_memory()
        try:
            self.begin(begin)
        except BaseException:
            self._pendings = []
            raise

    def _begin_later(self, begin: Begin, stream: _cuda.Stream | None) -> None:
        try:
            with _cuda.on_stream(stream):
                self.begin(begin)
        except Exception as error:
            self._failure, self._pendings = error.with_traceback(None), []

    def _claim_memory(self) -> None:
        with _users_lock:
            for extent in self._extents:
                users_of.setdefault(extent.storage, {})[self] = None

    def _await_earlier_users(self) -> None:
        for extent in self._extents:
            for work in tuple(users_of.get(extent.storage, ())):
                if self._follows(work) and any(conflict(extent, each) for each in work._extents):
                    self._follow(work)

    def _follow(self, earlier: "Work") -> None:
        earlier.finish()

    def _follows(self, other: "Work") -> bool:
        if other.has_begun():
            return True
        # Among the collectives of one group, the one that begins first is the earlier.
        is_in_line = other._group is self._group and not self.is_message
        return not is_in_line and other._number < self._number

    def has_begun(self) -> bool:
        return self._pendings is not None

    def is_ready(self, seconds: float = 0) -> bool:
        """Whether its outcome is known, after waiting that long for it."""
        if not seconds:
            return self._pendings is not None and all(each.ready() for each in self._pendings)
        deadline = time.monotonic() + seconds
        self._waiters.append(threading.get_ident())
        try:
            return self._await_beginning(seconds) and all(
                each.ready(deadline - time.monotonic()) for each in self._pendings or ()
            )
        finally:
            self._waiters.remove(threading.get_ident())

    def waiters(self) -> list[int]:
        return self._waiters.copy()

    def is_interrupted(self) -> bool:
        """Whether this thread is in a signal handler that was called from a wait for this work."""
        return threading.get_ident() in self._waiters

    def is_under_way(self) -> bool:
        """A message counts only while somebody waits for it, since it may never be matched."""
        matters = not self.is_message or bool(self._waiters)
        return self.has_begun() and (bool(self._open_futures) or (matters and not self.is_ready()))

    def _await_beginning(self, seconds: float) -> bool:
        if self._pendings is not None or self._deferral is None:
            return True
        line, begun = self._deferral
        line.make_way()
        return begun.wait(min(seconds, threading.TIMEOUT_MAX))

    def expire(self) -> None:
        """Of a message: makes it time out now, unless it has ended."""
        for pending in self._pendings or ():
            self._group.expire(pending)

    def finish(self) -> None:
        """Waits, and keeps a failure for `wait`."""
        if self._finished or self.is_interrupted():
            return
        self._waiters.append(threading.get_ident())
        try:
            self._await_beginning(math.inf)
            # As in Gloo, a message may be posted for any time, and the timeout is that of the wait.
            if self.is_message and not self.is_ready(self._group.timeout.total_seconds()):
                self.expire()
            with self._lock:
                if not self._finished:
                    self._finish()
        finally:
            self._waiters.remove(threading.get_ident())

    def _conclude(self) -> None:
        for pending in self._pendings or ():
            try:
                self._source = self._group.conclude(pending).source
            except ferrule.Error as error:
                self._failure = self._failure or error.with_traceback(None)

    def _land(self) -> None:
        """Returns once the results are in the tensors."""
        self._staging.copy_back()

    def _finish(self) -> None:
        self._conclude()
        try:
            if self._failure is None:
                self._land()
        except RuntimeError as error:
            self._failure = error
        with _users_lock:
            extents, self._extents = self._extents, []
            for storage in {extent.storage for extent in extents}:
                users = users_of.get(storage, {})
                users.pop(self, None)
                if not users:
                    users_of.pop(storage, None)
        if self.on_finished is not None:
            self.on_finished()
        self._finished = True
        self._group.forget(self)

    def has_finished(self) -> bool:
        return self._finished and not self._open_futures

    def has_ended(self) -> bool:
        """Finishes it if that takes no waiting, and raises nothing."""
        if not self._finished and self.is_ready():
            self.finish()
        return self._finished

    def is_completed(self) -> bool:
        has_ended = self.has_ended()
        self._group.raise_failure()
        return has_ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.is_awaited = True
        if timeout and (seconds := timeout.total_seconds()) > 0 and not self.is_ready(seconds):
            raise ferrule.Timeout(f"the {self.name} timed out after {seconds:g} s, and goes on")
        self.finish()
        self._end_wait()
        return True

    def _end_wait(self) -> None:
        registered, self._registered = self._registered, []
        for tensor in registered:  # Only this takes it out of PyTorch's registry.
            torch.ops._c10d_functional.wait_tensor(tensor)
        self._raise_failure()

    def _raise_failure(self) -> None:
        self._group.raise_failure()  # First, since that may be the cause of this call's own.
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return self.has_ended() and self._failure is None

    def exception(self) -> Exception | None:
        return self._failure if self.has_ended() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        return self._source

    _source_rank = source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        finished, device = _cuda.new_future(self._outputs), _cuda.first_device(self._outputs)
        # Only an exception from a callback reaches C++ as a failure. `set_exception` crashes DDP.
        future = finished.then(lambda _: self.result())
        # DDP's own reducer asks from C++, where no callback makes a collective. Its buckets need
        # not wait for each other.
        caller = sys._getframe().f_back
        is_for_python = caller is not None and "get_future" in caller.f_code.co_names

        def complete() -> None:
            with _cuda.on_device(device):
                finished.set_result(None)
            self._open_futures.pop()

        self._open_futures.append(None)
        self._group.complete_later(self, future, complete, is_for_python)
        return future
