"""Devices and streams, used so that no thread creates a context on a device without tensors.

A new thread's device is 0. PyTorch avoids a context there only until something selects that device
again: the end of a stream's `with`, a future that runs a callback on the device on which it was
completed, or a wait for an event. So all of those happen inside `on_device`.
"""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ferrule import _native
from ferrule.torch._threads import lacks_device

Stream: TypeAlias = torch.cuda.Stream
Event: TypeAlias = torch.cuda.Event

_idle_streams: dict[torch.device, list[Stream]] = collections.defaultdict(list)
os.register_at_fork(after_in_child=_idle_streams.clear)


def device_of(tensor: Tensor) -> torch.device | None:
    return tensor.device if tensor.is_cuda else None


def first_device(tensors: Iterable[Tensor]) -> torch.device | None:
    return next(filter(None, map(device_of, tensors)), None)


def current_stream(device: torch.device | None) -> Stream | None:
    return None if device is None else torch.cuda.current_stream(device)


def on_device(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """It does nothing unless that is a CUDA device."""
    if device is None or device.type != "cuda":
        return contextlib.nullcontext()
    # A group's thread stays on its first device. It may be the last to hold a future, and PyTorch
    # 2.11 selects the thread's device when it destroys one.
    if lacks_device():
        torch.cuda.set_device(device)
    return torch.cuda.device(device)


@contextlib.contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    """PyTorch's own context initialises CUDA on the thread's device, even if given no stream."""
    if stream is None:
        yield
        return
    with on_device(stream.device), torch.cuda.StreamContext(stream):
        yield


def mark(stream: Stream) -> Event:
    """An event behind the work that is now queued."""
    with on_device(stream.device):
        event: Event = stream.record_event()
        return event


def take_stream(device: torch.device) -> Stream:
    """One that nobody else uses. PyTorch hands its own out in turn, so others share those."""
    with contextlib.suppress(IndexError):
        return _idle_streams[device].pop()
    return torch.cuda.ExternalStream(_native.create_stream(device.index), device)


def give_back(stream: Stream) -> None:
    """Nothing may be left on it that waits."""
    _idle_streams[stream.device].append(stream)


def new_future(tensors: Iterable[Tensor]) -> "torch.futures.Future[Any]":
    """If it gets those tensors as its result, their users wait for the stream that gave them."""
    devices: list[Any] = list(set(filter(None, map(device_of, tensors))))
    return torch.futures.Future(devices=devices)
