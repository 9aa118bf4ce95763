"""A communicator whose members never change: once one is lost, every call fails and says who."""

import atexit
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

import ferrule
from ferrule._memory import lend
from ferrule._native import Operation
from ferrule._options import choose
from ferrule.torch import _rendezvous
from ferrule.torch._callbacks import Callbacks
from ferrule.torch._staging import Staging
from ferrule.torch._work import Work, await_earlier_users, extents_of, users_of

Begin = Callable[[Staging], list[ferrule.Pending]]
_FOREVER = 10**12  # In any unit.


class FixedGroup:
    def __init__(self, group: Any, options: dict[str, Any]) -> None:
        self.communicator, self._master = _rendezvous.found(group, options)
        self._size = group.group_size
        self._host = self.communicator.members[0].name
        self._loss = "a peer was lost while the group was founded"
        # Waiting can renumber the ranks, which must not happen between a check and a call.
        self._lock = threading.RLock()
        self._unfinished: OrderedDict[Work, None] = OrderedDict()
        self._blocking: set[Operation] = set()  # Calls in flight that have no `Work`.
        self._callbacks = Callbacks()
        _open.add(self)

    def start(
        self,
        begin: Begin,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        reduces: bool = False,
        is_message: bool = False,
    ) -> Work:
        extents = extents_of(reads, writes)
        await_earlier_users(extents)
        while (oldest := self._oldest()) is not None and oldest.is_completed():
            pass  # Nobody may ever wait for it.
        staging = Staging(reduces)
        with self._lock:
            self._check_whole()
            work = Work(self, begin(staging), staging, extents, writes, is_message)
            self._unfinished[work] = None
        return work

    def all_reduce_now(self, tensor: Tensor, op: str, options: dict[str, Any]) -> bool:
        """Blocks. False for a call that needs `start`, which takes three times as long if small."""
        if users_of or not tensor.is_cpu:
            return False
        try:
            lent = lend(tensor, "tensor", True)
        except ferrule.InvalidArgument:
            return False
        with self._lock:
            self._check_whole()
            operation = self.communicator._member.start(
                "all_reduce", (lent, lent), choose("op", op), 0, None, None, options
            )
            self._blocking.add(operation)
        try:
            self.conclude(operation)
        finally:
            self._blocking.discard(operation)
        return True

    def _check_whole(self) -> None:
        if self.communicator.size != self._size:
            raise ferrule.PeerLost(f"the process group is broken, after {self._loss}")

    def _oldest(self) -> Work | None:
        with self._lock:
            return next(iter(self._unfinished), None)

    def conclude(self, pending: ferrule.Pending | Operation) -> ferrule.Report:
        pending.ready(_FOREVER)
        with self._lock:
            was_whole = self.communicator.size == self._size
            try:
                return pending.wait()
            except ferrule.OutcomeUnknown as error:
                if "master" not in str(error):
                    raise
                raise ferrule.PeerLost(
                    f"{error}. The master ran in rank 0 ({self._host})"
                ) from None
            except ferrule.Error as error:
                if was_whole:
                    self._loss = str(error)
                raise

    def forget(self, work: Work) -> None:
        with self._lock:
            self._unfinished.pop(work, None)

    def finish_collectives(self) -> None:
        with self._lock:
            works = [work for work in self._unfinished if not work.is_message]
        for work in works:
            work.finish()

    def when_finished(self, work: Work, callback: Callable[[], None]) -> None:
        def complete() -> None:
            work.finish()
            callback()

        if work.is_completed():
            complete()
        else:  # A message may end at any time, and must not hold the others up.
            self._callbacks.run(complete, in_turn=not work.is_message)

    def is_idle(self) -> bool:
        with self._lock:
            is_blocked, works = bool(self._blocking), list(self._unfinished)
        return not is_blocked and all(work.is_completed() for work in works)

    def close(self, abort: bool = False) -> None:
        if self not in _open:
            return
        if abort:
            self.communicator.abort()
        self.communicator.close()
        _open.discard(self)
        while (oldest := self._oldest()) is not None:
            oldest.finish()
            self.forget(oldest)
        self._callbacks.close()
        if self._master is not None:
            _rendezvous.retire(self._master)
            self._master = None


_open: set[FixedGroup] = set()
os.register_at_fork(after_in_child=_open.clear)


@atexit.register
def _close_all() -> None:
    # Closing a group waits for its callbacks, and those may be waiting for another group.
    for group in list(_open):
        if not group.is_idle():
            group.communicator.abort()
    for group in list(_open):
        group.close(abort=not group.is_idle())
