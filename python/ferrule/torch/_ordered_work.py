"""A call that is ordered on a CUDA stream, so that only streams wait for it, as on NCCL.

All of it is queued when it begins: the copies into stand-ins, Ferrule's own stream-ordered calls,
the copies back, and an event. The host comes back to it only to learn the outcome.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

import ferrule
from ferrule.torch import _cuda
from ferrule.torch._staging import unwrapped
from ferrule.torch._work import Begin, Work, WorkOwner


def _alive(references: Sequence[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for reference in references if (tensor := reference()) is not None]


class OrderedWork(Work):
    """It runs on the `side` stream behind the current one, or without that on the current one."""

    def __init__(
        self,
        group: WorkOwner,
        name: str,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        device: torch.device,
        side: _cuda.Stream | None,
        on_failure: Callable[[Exception], None],
    ) -> None:
        super().__init__(group, name, reads, writes)
        current = torch.cuda.current_stream(device)
        self._device, self._stream = device, current if side is None else side
        self._on_failure = on_failure
        self._staging.is_ordered = True
        # Whether the program goes on as if the call had ended, since a stream waits for it.
        self.is_relied_on = side is None
        self._is_given_up = False
        self._start: _cuda.Event | None = None
        self._end: _cuda.Event | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._results = [weakref.ref(tensor) for tensor in writes]
        # A future makes streams wait only if it has a tensor, so that of a send has the input.
        self._awaited = self._results or [weakref.ref(tensor) for tensor in reads]
        if side is None:
            # The host may be many layers ahead of the device. If each call kept its tensors until
            # it had ended, FSDP would hold all of those layers unsharded.
            self._outputs = []
            return
        self._start = _cuda.mark(current)
        for tensor in (*reads, *writes):
            # A reference is not enough, since FSDP frees the storage of a tensor that it keeps.
            unwrapped(tensor).record_stream(side)

    def begin(self, begin: Begin) -> None:
        with _cuda.on_stream(self._stream):
            if self._start is not None:
                self._stream.wait_event(self._start)
            self._await_earlier_users()
            with ferrule.stream_batch():
                pendings = begin(self._staging)
            for pending in pendings:
                pending._operation.disown()
            self._staging.run_steps()
            self._end = _cuda.mark(self._stream)
            if self._start is not None:  # Later, it would also wait for the stream's later calls.
                self._future = self._complete_future()
        self._pendings = pendings
        self._claim_memory()

    def _begin_later(self, begin: Begin, stream: _cuda.Stream | None) -> None:
        super()._begin_later(begin, stream)
        if self._failure is not None:
            self._on_failure(self._failure)

    def _follow(self, earlier: Work) -> None:
        if not isinstance(earlier, OrderedWork):
            return earlier.finish()
        earlier._hold(self._stream)

    def _hold(self, stream: _cuda.Stream) -> None:
        """Makes that stream wait for this call."""
        self._await_beginning(math.inf)
        if self._end is not None and stream != self._stream and not self._finished:
            with _cuda.on_device(stream.device):
                stream.wait_event(self._end)

    def _conclude(self) -> None:
        super()._conclude()
        if self._failure is not None and not self._is_given_up:
            self._on_failure(self._failure)

    def _land(self) -> None:
        if self._end is not None:
            with _cuda.on_device(self._device):
                self._end.synchronize()

    def expire(self) -> None:
        self._is_given_up = not self.is_relied_on  # Its end is then no failure of the group.
        super().expire()

    def has_ended(self) -> bool:
        if not self._finished and self.is_ready():
            self._conclude()
            with _cuda.on_device(self._device):
                has_passed = self._failure is not None or self._end is None or self._end.query()
            if has_passed:
                self.finish()
        return self._finished

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Only with a timeout does it block the host."""
        if timeout and timeout.total_seconds() > 0:
            return super().wait(timeout)
        self.is_relied_on = True
        self._hold(torch.cuda.current_stream(self._device))
        self._end_wait()
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return _alive(self._results)

    def source_rank(self) -> int:
        self.finish()
        return super().source_rank()

    _source_rank = source_rank

    def _complete_future(self) -> "torch.futures.Future[Any]":
        tensors = _alive(self._awaited)
        future = _cuda.new_future(tensors)
        future.set_result(tensors)
        return future

    def get_future(self) -> "torch.futures.Future[Any]":
        """It is complete, so callbacks run at once, on streams that wait for this call."""
        self.is_relied_on = True
        self._await_beginning(math.inf)
        self._raise_failure()
        if self._future is not None:
            return self._future
        with _cuda.on_stream(self._stream):
            return self._complete_future()
