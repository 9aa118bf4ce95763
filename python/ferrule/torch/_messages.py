"""PyTorch's sends and receives, alone or in the batches of `batch_isend_irecv`."""

import sys
import threading
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

import ferrule
from ferrule.torch._fixed_group import FixedGroup
from ferrule.torch._staging import Staging
from ferrule.torch._work import Done, Work


class Message(NamedTuple):
    is_sent: bool
    rank: int
    tag: int
    tensor: Tensor


def transmit(group: FixedGroup, *messages: Message) -> Work:
    def begin(staging: Staging) -> list[ferrule.Pending]:
        arrays = [
            (staging.read if each.is_sent else staging.write)(each.tensor) for each in messages
        ]
        start, options = group.communicator.start, dict[str, Any]()
        if staging.is_ordered:  # No thread will wait for it, and so none could give it up.
            options = {"stream_ordered": True, "leave_on_failure": True, "timeout": group.timeout}
        return group.launch(
            lambda: [
                (start.send if each.is_sent else start.receive)(
                    array, each.rank, each.tag, **options
                )
                for each, array in zip(messages, arrays, strict=True)
            ]
        )

    reads = [each.tensor for each in messages if each.is_sent]
    writes = [each.tensor for each in messages if not each.is_sent]
    name = "send_and_recv" if reads and writes else "send" if reads else "recv"
    return group.start(name, begin, reads, writes, route=frozenset(each[:3] for each in messages))


def _tensors_of_batch() -> list[Tensor]:
    """Those of the `batch_isend_irecv` that this thread is in, if any."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "batch_isend_irecv":
        frame = frame.f_back
    return [each.tensor for each in frame.f_locals.get("p2p_op_list", ())] if frame else []


class _Collecting(threading.local):
    messages: list[Message] | None = None


class Batches:
    """Collects the messages of a `batch_isend_irecv`, so that they can be queued side by side.

    PyTorch asks a backend whether it coalesces without saying for what, so that is read from the
    frame that asks. A batch that is not ordered on a stream goes on giving a work for each message.
    """

    def __init__(self, group: FixedGroup) -> None:
        self._group, self._thread = group, _Collecting()

    def is_asked_for(self) -> bool:
        return self._group.orders(_tensors_of_batch())

    def begin(self) -> None:
        if not self.is_asked_for():
            raise ferrule.InvalidArgument(
                "the backend coalesces only the stream-ordered messages of `batch_isend_irecv`"
            )
        self._thread.messages = []

    def add(self, message: Message) -> dist.Work:
        """Outside a batch, the message starts at once."""
        if self._thread.messages is None or not _tensors_of_batch():
            self._thread.messages = None  # After an exception, PyTorch does not end its batch.
            return transmit(self._group, message)
        self._thread.messages.append(message)
        return Done([])  # `batch_isend_irecv` drops it, and returns the work of the whole batch.

    def end(self) -> Work:
        messages, self._thread.messages = self._thread.messages or [], None
        return transmit(self._group, *messages)
