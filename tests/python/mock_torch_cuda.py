"""Puts the mock driver's streams and events in the place of `torch.cuda`'s, which cannot use it.

A CPU tensor in the mock's managed memory counts as a CUDA tensor. Its copies run in stream order,
as kernels do. Whatever would make PyTorch create a context on device 0 fails an assertion.
"""

import contextlib
import ctypes
import threading

import mock_cuda
import torch

from ferrule import _memory
from ferrule.torch import _cuda

DEVICE = torch.device("cuda", mock_cuda.DEVICE)
_ARENA_BYTES = 1 << 24


class _Thread(threading.local):
    device = None
    stream = None


_thread = _Thread()
recorded = set()  # Pairs of a tensor's address and a stream that the allocator has been told of.


def current_device():
    return _thread.device


def _needs_device():
    assert _thread.device == DEVICE, "PyTorch would create a context on device 0"


class Event(mock_cuda.Event):
    def query(self):
        _needs_device()
        return super().query()

    def synchronize(self):
        _needs_device()
        super().synchronize()


class Stream(mock_cuda.Stream):
    device = DEVICE

    def record_event(self):
        return Event(self)


class Future(torch.futures.Future):
    def set_result(self, result):
        _needs_device()
        if result:
            result[0].completed = current_stream().record_event()
        super().set_result(result)


def wait_for(future):
    """As a CUDA future's `wait`. PyTorch passes a future through C++, which drops its class."""
    result = future.wait()
    current_stream().wait_event(result[0].completed)
    return result


@contextlib.contextmanager
def _selecting(name, value):
    before = getattr(_thread, name)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


def on(stream):
    return _selecting("stream", stream)


def _stream_context(stream):
    _needs_device()
    return on(stream)


def current_stream(device=DEVICE):
    return _thread.stream or _default_stream


def _is_managed(tensor):
    part = tensor._values() if tensor.is_sparse else tensor
    return 0 <= part.untyped_storage().data_ptr() - _arena.ctypes.data < _ARENA_BYTES


def empty(shape, dtype):
    global _used
    size = torch.Size(shape).numel() * dtype.itemsize
    start, _used = _used, _used + size + -size % 64
    return torch.from_numpy(_arena[start : start + size]).view(dtype).view(shape)


def cuda(values):
    """The tensor has its values only once the current stream has come to that."""
    return empty(values.shape, values.dtype).copy_(values)


def read(tensor):
    """In the order of the current stream."""
    seen = []
    current_stream().launch(lambda: seen.append(tensor.tolist()))
    current_stream().synchronize()
    return seen[0]


def install():
    global _arena, _used, _default_stream
    # The process is a fork, and too old for LD_LIBRARY_PATH. The loader finds this by its SONAME.
    ctypes.CDLL(mock_cuda.FOLDER / "libcuda.so.1")
    _arena, _used, _default_stream = mock_cuda.managed_bytes(_ARENA_BYTES), 0, Stream()
    plain, lend_plain = torch._C.TensorBase, _memory._lend_tensor

    def copy(target, source):
        if not _is_managed(target):
            return plain.copy_(target, source)
        tensors = [target.detach(), source.detach()]

        def kernel():
            with torch.inference_mode():
                plain.copy_(*tensors)
            tensors.clear()

        current_stream().launch(kernel)
        return target

    def new_empty(like, shape, dtype=None):
        if not _is_managed(like):
            return plain.new_empty(like, shape, dtype=dtype)
        return empty([shape] if isinstance(shape, int) else shape, dtype or like.dtype)

    def lend(*arguments):
        address, count, number, _, storage = lend_plain(*arguments)
        return address, count, number, _cuda.device_of(arguments[1]), storage

    torch.Tensor.copy_, torch.Tensor.new_empty = copy, new_empty
    torch.Tensor.clone = lambda tensor: cuda(tensor) if _is_managed(tensor) else plain.clone(tensor)
    torch.Tensor.record_stream = lambda tensor, stream: recorded.add((tensor.data_ptr(), stream))
    torch.cuda.device = lambda device: _selecting("device", device)
    torch.cuda.set_device = lambda device: setattr(_thread, "device", device)
    torch.cuda.current_stream, torch.cuda.StreamContext = current_stream, _stream_context
    torch.cuda.ExternalStream = lambda handle, device: Stream(handle)
    _memory._lend_tensor = lend
    _cuda.device_of = lambda tensor: DEVICE if _is_managed(tensor) else None
    _cuda.new_future = lambda tensors: (
        Future() if _cuda.first_device(tensors) else torch.futures.Future()
    )
