"""A group's stream-ordered calls: their streams, their reaping, and the failure that ends them.

Ranks notice a failure at different calls, so they could not agree on where to go on. The first one
therefore breaks the group for good.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

import ferrule
from ferrule._streams import is_in_stream_batch
from ferrule.torch import _cuda
from ferrule.torch._ordered_work import OrderedWork
from ferrule.torch._staging import unwrapped
from ferrule.torch._work import WorkOwner

_VARIABLE = "FERRULE_STREAM_ORDERED"
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def is_wanted(option: Any, restore: bool) -> bool:
    """`option` is `stream_ordered` of the `pg_options`, which goes before the environment."""
    name, value = "`stream_ordered`", option
    if option is None:
        name, value = _VARIABLE, os.environ.get(_VARIABLE, "")
    if (word := str(value).strip().lower()) not in _YES + _NO:
        raise ferrule.InvalidArgument(f"{name} is {value!r}, and neither true nor false")
    if word in _YES and restore and option is not None:
        raise ferrule.InvalidArgument(
            "`stream_ordered` does not go with `restore`: the work that is queued behind a call "
            "would run before the program hears of its failure"
        )
    return word in _YES and not restore


def device_for(tensors: Sequence[Tensor]) -> torch.device | None:
    """The device of a call that can be ordered, since it has only dense tensors on that one."""
    devices = {_cuda.device_of(tensor) for tensor in tensors}
    if len(devices) != 1 or None in devices:
        return None
    for tensor in map(unwrapped, tensors):
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_wrapper or tensor.layout is not torch.strided:
            return None
    return devices.pop()


class _Queue:
    """Calls that end in the order in which they were made, and the side stream that they share."""

    def __init__(self, device: torch.device) -> None:
        self.stream = _cuda.take_stream(device)
        self.works: deque[OrderedWork] = deque()
        self.users = 0  # Those works, and the calls that are being made.


class StreamOrder:
    """Collectives have one queue. Messages have one for each route, so none holds another up."""

    def __init__(self, abort: Callable[[], None]) -> None:
        self._abort = abort
        self._lock = threading.RLock()
        self._queues: dict[tuple[torch.device, Hashable], _Queue] = {}
        self._failure: Exception | None = None
        self._was_raised = False

    def start(
        self,
        group: WorkOwner,
        name: str,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        device: torch.device,
        route: Hashable,
        is_async: bool,
        enter: Callable[[OrderedWork], None],
    ) -> OrderedWork:
        """`route` is None for a collective, and `enter` has the work begin."""
        if is_in_stream_batch():  # Its event would be queued ahead of its result.
            raise ferrule.InvalidArgument(
                f"{name}: a stream-ordered call of the backend cannot be part of a "
                "`ferrule.stream_batch()`; use `batch_isend_irecv` for messages"
            )
        with self._lock:
            if (queue := self._queues.get((device, route))) is None:
                queue = self._queues[device, route] = _Queue(device)
            queue.users += 1
        try:
            side = queue.stream if is_async else None
            enter(work := OrderedWork(group, name, reads, writes, device, side, self._fail))
        except BaseException:
            with self._lock:
                queue.users -= 1
            raise
        queue.works.append(work)
        return work

    def relied_on(self) -> list[OrderedWork]:
        with self._lock:
            works = [work for queue in self._queues.values() for work in list(queue.works)]
        return [work for work in works if work.is_relied_on and work.has_begun()]

    def reap(self) -> None:
        """Finishes the calls that have ended, and waits for none."""
        with self._lock:
            # Collectives go first. Their failure names the cause, and that of a message may only
            # name a rank that has left over it.
            queues = sorted(self._queues.items(), key=lambda item: item[0][1] is not None)
        for key, queue in queues:
            while (oldest := self._oldest(queue)) is not None and oldest.has_ended():
                with self._lock:
                    if self._oldest(queue) is oldest:
                        queue.works.popleft()
                        queue.users -= 1
            with self._lock:
                if not queue.users and self._queues.get(key) is queue:
                    del self._queues[key]
                    if self._failure is None:  # After a failure, the stream may be stuck.
                        _cuda.give_back(queue.stream)

    @staticmethod
    def _oldest(queue: _Queue) -> OrderedWork | None:
        try:
            return queue.works[0]
        except IndexError:
            return None

    def _fail(self, error: Exception) -> None:
        """The abort releases every stream, also those of messages whose peers have given up."""
        with self._lock:
            if self._failure is not None:
                return
            self._failure = error
        self._abort()

    def raise_failure(self) -> None:
        self.reap()
        if self._failure is not None:
            self._was_raised = True
            raise type(self._failure)(*self._failure.args)

    def take_unreported_failure(self) -> Exception | None:
        self.reap()
        if self._failure is None or self._was_raised:
            return None
        self._was_raised = True
        return type(self._failure)(*self._failure.args)
