"""A communicator whose members never change: once one is lost, every call fails and says who."""

import atexit
import contextlib
import logging
import os
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

import ferrule
from ferrule._memory import lend
from ferrule._native import Operation
from ferrule._options import choose, for_native
from ferrule.torch import _cuda, _rendezvous, _stream_order
from ferrule.torch._daemons import await_woken, waking
from ferrule.torch._order import Line, PlaceLost, in_present_turns, note_call
from ferrule.torch._profiling import begin_range, is_profiling
from ferrule.torch._quantization import ENCODED_TYPES, quantization_for
from ferrule.torch._threads import Task, Threads
from ferrule.torch._work import Begin, Work, users_of

_log = logging.getLogger("ferrule")

_FOREVER = 10**12  # In any unit.
# How long an exit waits for the receivers of sends.
_SEND_PATIENCE_S = 3
# How long an exit waits for collectives that the program has made and not waited for.
_EXIT_PATIENCE_S = 10
# `restore` is each rank's own choice, but all ranks must agree on whether a call resumes.
_RESTORE_KEY = "ferrule/restore"
# Fewer values are losses, norms and counts rather than gradients, and a codec saves them no time.
_LEAST_QUANTIZED_COUNT = 4096


class FixedGroup:
    def __init__(self, founding: _rendezvous.Founding, options: dict[str, Any]) -> None:
        """`options` are the `pg_options`: `JoinOptions`, and the keys that are taken out here."""
        options = dict(options)
        self._quantization = quantization_for(
            options.pop("quantize", None), options.pop("between_sites", None)
        )
        self.restore = options.pop("restore", False)
        is_ordered = _stream_order.is_wanted(options.pop("stream_ordered", None), self.restore)
        self._order = _stream_order.StreamOrder(self.abort) if is_ordered else None
        if self.restore:
            founding.store.set(_RESTORE_KEY, "on some rank")
        self.communicator, self._master = _rendezvous.found(founding, options)
        self.communicator._member.resume_among_same_members()
        self._resumes = False
        with contextlib.suppress(RuntimeError):  # The store's server may have left already.
            self._resumes = not founding.store.check([_RESTORE_KEY])
        self.set_timeout(founding.timeout)
        self.rank, self.size = founding.rank, founding.size
        self.names = [member.name for member in self.communicator.members]
        self.collectives_made = 0
        self._loss = "a peer was lost while the group was founded"
        # Waiting can renumber the ranks, which must not happen between a check and a call.
        self._lock = threading.RLock()
        self._collectives: OrderedDict[Work, None] = OrderedDict()  # Those not finished.
        self._messages: OrderedDict[Work, None] = OrderedDict()  # Likewise.
        self._blocking: dict[Operation, int] = {}  # Calls that have no `Work`, and their threads.
        self._is_closing = False
        self._closer: threading.Thread | None = None  # It waits for sends that outlast `close`.
        self._threads = Threads()
        self._line = Line(self._threads)
        _open.add(self)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self._usual_options = for_native({"timeout": timeout, **self.recovery_for("all_reduce")})

    def recovery_for(self, call: str) -> ferrule.CallOptions:
        """Unless some rank keeps a copy of its tensor, an all-reduce outlives a link without."""
        if call == "all_reduce" and self._resumes:
            return {"on_peer_loss": "resume"}
        return {"restore": self.restore}

    def codec_for(self, call: str, tensor: Tensor | None, op: str | None) -> ferrule.CallOptions:
        """Only large sums are quantised. Weights that are gathered or broadcast stay exact."""
        if not self._quantization or tensor is None or call not in ("all_reduce", "reduce_scatter"):
            return {}
        is_large = tensor.numel() >= _LEAST_QUANTIZED_COUNT
        is_sum = op in ("sum", "avg", "premul_sum") and tensor.dtype in ENCODED_TYPES
        return self._quantization if is_large and is_sum else {}

    def orders(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a call on those would be ordered on a stream."""
        return self._order is not None and _stream_order.device_for(tensors) is not None

    def start(
        self,
        name: str,
        begin: Begin,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        is_slow: bool = False,
        is_async: bool = True,
        route: Hashable = None,
    ) -> Work:
        """`begin` starts its operations through `launch`. If it `is_slow`, it waits for some.

        Messages have a `route`, and those with the same one are matched in order.
        """

        def enter(work: Work) -> None:
            self._enter(work, begin, reads, writes, is_slow)

        tensors = [*reads, *writes]
        if self._order is not None:
            self._order.raise_failure()
            if not is_slow and (device := _stream_order.device_for(tensors)) is not None:
                # A call that may begin later cannot count on the current stream's place.
                is_async = is_async or not self._line.is_clear()
                return self._order.start(self, name, reads, writes, device, route, is_async, enter)
        enter(work := Work(self, name, reads, writes))
        if self._order is not None and _cuda.first_device(tensors) is not None:
            work.finish()  # Until then, Ferrule would refuse the ordered calls.
        return work

    def _enter(
        self,
        work: Work,
        begin: Begin,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        is_slow: bool,
    ) -> None:
        unfinished = self._messages if work.is_message else self._collectives
        if unfinished:
            self._reap(unfinished)
        if is_profiling():
            work.on_finished = begin_range(f"ferrule:{work.name}", reads or writes)
        if work.is_message:
            work.begin(begin)
        else:
            self.collectives_made += 1
            try:
                work.enter(self._line, begin, reads, is_slow)
            except PlaceLost as error:
                self.abort()  # Or the others would match it with another call.
                raise ferrule.OutcomeUnknown(f"{work.name}: {error}") from None
        note_call(work)
        with self._lock:
            unfinished[work] = None
            if work.is_message and self._is_closing:
                work.expire()
        if work.on_finished is not None and not work.is_message:
            self._threads.run(work.finish)  # So the range ends with the call, and not the wait.

    def raise_failure(self) -> None:
        if self._order is not None:
            self._order.raise_failure()

    def launch(self, start: Callable[[], list[ferrule.Pending]]) -> list[ferrule.Pending]:
        with self._lock:
            self._check_whole()
            return start()

    def all_reduce_now(self, tensor: Tensor, op: str) -> bool:
        """Blocks. False for a call that needs `start`, which takes three times as long if small."""
        if _cuda.device_of(tensor) or not self._line.is_clear() or is_profiling():
            return False
        if tensor.itemsize == 1 and tensor.is_floating_point():  # It is reduced as float32.
            return False
        if self._quantization and self.codec_for("all_reduce", tensor, op):
            return False
        try:
            lent = lend(tensor, "tensor", True)
        except ferrule.InvalidArgument:
            return False
        if users_of and tensor.untyped_storage().data_ptr() in users_of:
            return False
        self.raise_failure()
        self.collectives_made += 1
        with self._lock:
            self._check_whole()
            operation = self.communicator._member.start(
                "all_reduce", (lent, lent), choose("op", op), 0, None, None, self._usual_options
            )
            self._blocking[operation] = threading.get_ident()
        try:
            self.conclude(operation)
        finally:
            del self._blocking[operation]
        return True

    def _check_whole(self) -> None:
        if self.communicator.size != self.size:
            raise ferrule.PeerLost(f"the process group is broken, after {self._loss}")

    def _reap(self, unfinished: OrderedDict[Work, None]) -> None:
        """Nobody may ever wait for a call, so each new one finishes those that have ended."""
        while True:
            with self._lock:
                if (oldest := next(iter(unfinished), None)) is None:
                    return
                if oldest.is_message:  # They end in any order, so another is looked at next time.
                    unfinished.move_to_end(oldest)
            if not oldest.has_ended():
                return
            self.forget(oldest)

    def conclude(self, pending: ferrule.Pending | Operation) -> ferrule.Report:
        pending.ready(_FOREVER)
        with self._lock:
            was_whole = self.communicator.size == self.size
            try:
                return pending.wait()
            except ferrule.OutcomeUnknown as error:
                if not self.communicator._member.lacked_verdict():
                    raise
                raise ferrule.PeerLost(
                    f"{error}. The master ran in rank 0 ({self.names[0]})"
                ) from None
            except ferrule.Error as error:
                if was_whole:
                    self._loss = str(error)
                raise

    def expire(self, pending: ferrule.Pending) -> None:
        with self._lock:  # It keeps `conclude` from taking the operation away meanwhile.
            pending._operation.expire()

    def forget(self, work: Work) -> None:
        with self._lock:
            (self._messages if work.is_message else self._collectives).pop(work, None)

    def calls_in_flight(self) -> list[Work]:
        """Those that a barrier finishes."""
        return [work for work in self._due() if work.has_begun()]

    def _due(self) -> list[Work]:
        """The unfinished collectives, and the messages that a stream of the program waits for."""
        relied_on = [] if self._order is None else self._order.relied_on()
        return self._list(self._collectives) + [work for work in relied_on if work.is_message]

    def _list(self, unfinished: OrderedDict[Work, None]) -> list[Work]:
        with self._lock:
            return list(unfinished)

    def complete_later(
        self, work: Work, future: "torch.futures.Future[Any]", complete: Task, in_line: bool
    ) -> None:
        """Has the future completed once the work has ended."""

        def finish_and_complete() -> None:
            work.finish()
            complete()

        if work.has_ended():
            complete()
        elif work.is_message:  # It may end at any time, and must not hold the others up.
            self._threads.run(in_present_turns(finish_and_complete))
        elif in_line:
            self._line.add_future(future, work.finish, complete)
        elif self._line.is_clear():
            self._threads.run_serially(finish_and_complete)
        else:
            self._threads.run(in_present_turns(finish_and_complete))

    def has_ended_collectives(self, deadline: float) -> bool:
        """Waits until then, unless a daemon is blocked in one or the program has given one up."""
        works = self._due()
        is_hopeless = any(work.is_awaited and not work.is_ready() for work in works)
        return not self._blocking and not is_hopeless and _await_all(works, deadline)

    def end_messages(self, deadline: float) -> None:
        """Gives up the receives at once, and the sends at that time."""
        with self._lock:
            self._is_closing = True
            messages = sorted(self._messages, key=lambda work: work.name == "send")
        for work in messages:
            if work.name != "send" or work.is_interrupted() or not _await_all([work], deadline):
                with waking(work.waiters()):
                    work.expire()

    def abort(self) -> None:
        with waking(self._waiters()):
            self.communicator.abort()

    def _waiters(self) -> list[int]:
        # It takes no lock, since a thread that holds the lock may be blocked until the abort.
        works = [*self._collectives, *self._messages]
        in_works = [thread for work in works for thread in work.waiters()]
        return in_works + list(self._blocking.values())

    def close(self, abort: bool = False, is_exiting: bool = False) -> None:
        """Raises the failure of a stream-ordered call, if the program has not heard of it yet."""
        if self not in _open:
            return
        self._close(abort, is_exiting)
        self._report_failure(raises=not (abort or is_exiting))

    def _report_failure(self, raises: bool) -> None:
        if self._order is not None and (failure := self._order.take_unreported_failure()):
            if raises:
                raise failure
            _log.error("a stream-ordered call has failed, and its result is undefined: %s", failure)

    def _close(self, abort: bool, is_exiting: bool) -> None:
        if abort:
            self.abort()
        if self._closer is not None:
            return
        # In a signal handler, the callbacks may be waiting for the wait that it has interrupted.
        is_interrupted = any(work.is_interrupted() for work in self._unfinished())
        if not (abort or is_exiting or is_interrupted):
            self._line.drain()
        for work in self._due():
            work.finish()
        sends = [work for work in self._list(self._messages) if work.name == "send"]
        if abort or is_exiting or is_interrupted or all(work.is_ready() for work in sends):
            return self._leave(time.monotonic(), joins_threads=not is_interrupted)
        # As in Gloo, this returns at once, and the sends can still be received and waited for.
        deadline = time.monotonic() + self.timeout.total_seconds()

        def leave_later() -> None:
            self._leave(deadline, joins_threads=True)
            self._report_failure(raises=False)

        self._closer = threading.Thread(target=leave_later, name="ferrule-closer", daemon=True)
        self._closer.start()
        _closers.add(self._closer)

    def _unfinished(self) -> list[Work]:
        return self._list(self._collectives) + self._list(self._messages)

    def _leave(self, deadline_of_sends: float, joins_threads: bool) -> None:
        self.end_messages(deadline_of_sends)
        with waking(self._waiters()):
            self.communicator.close()
        _open.discard(self)
        for work in self._unfinished():
            work.finish()
        self._threads.close(joins_threads)
        if self._master is not None:
            _rendezvous.retire(self._master)
            self._master = None


def _await_all(works: Sequence[Work], deadline: float) -> bool:
    return all(work.is_ready(max(deadline - time.monotonic(), 0)) for work in works)


_open: set[FixedGroup] = set()
_closers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
os.register_at_fork(after_in_child=_open.clear)
os.register_at_fork(after_in_child=_closers.clear)


@atexit.register
def _close_all() -> None:
    now = time.monotonic()
    # After a crash the launcher should hear at once.
    is_patient = not hasattr(sys, "last_value")
    # Closing a group waits for its callbacks, and those may be waiting for another group.
    for group in list(_open):
        if not group.has_ended_collectives(now + is_patient * _EXIT_PATIENCE_S):
            group.abort()
        group.end_messages(now + is_patient * _SEND_PATIENCE_S)
    for group in list(_open):
        group.close(abort=not group.has_ended_collectives(now), is_exiting=True)
    for closer in list(_closers):
        closer.join()
    await_woken()
