"""The mock of the CUDA driver through ctypes: streams, events, and arrays on its second device."""

import ctypes
import functools
import os
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[2] / os.environ.get("BUILD", "build") / "lib/mock"
DEVICE = 1  # Not the first, so that a stray context shows.
_NOT_READY = 600

needs_mock = pytest.mark.skipif(
    not (FOLDER / "libcuda.so.1").exists(),
    reason=f"{FOLDER} has no mock of the CUDA driver: run ./dev build -DFERRULE_BUILD_TESTS=ON",
)


@functools.cache
def _driver():
    library, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert hasattr(library, "cuda_mock_controls"), "the real driver is loaded"
    assert library.cuInit(0) == 0 == library.cuDevicePrimaryCtxRetain(byref(context), DEVICE)
    return library, context


def call(name, *arguments):
    """False if the driver says that something is not ready."""
    library, context = _driver()
    assert library.cuCtxPushCurrent_v2(context) == 0
    status = getattr(library, name)(*arguments)
    assert library.cuCtxPopCurrent_v2(byref(c_void_p())) == 0
    assert status in (0, _NOT_READY), f"{name} gave {status}"
    return status == 0


def devices_with_contexts():
    def has_one(device):
        call("cuDevicePrimaryCtxGetState", device, byref(ctypes.c_uint()), byref(is_active))
        return is_active.value

    is_active = ctypes.c_int()
    return list(filter(has_one, range(4)))


class Event:
    def __init__(self, stream):
        self.handle = c_void_p()
        call("cuEventCreate", byref(self.handle), 2)
        call("cuEventRecord", self.handle, stream.handle)

    def query(self):
        return call("cuEventQuery", self.handle)

    def synchronize(self):
        call("cuEventSynchronize", self.handle)


_kernels = []  # The driver has their addresses.


class Stream:
    def __init__(self, handle=None):
        self.handle = c_void_p(handle)
        if handle is None:
            call("cuStreamCreate", byref(self.handle), 1)
        self.cuda_stream = self.handle.value

    def launch(self, kernel):
        """Runs a Python function in the stream's order, which needs the GIL."""
        _kernels.append(ctypes.CFUNCTYPE(None, c_void_p)(lambda _: kernel()))
        call("cuLaunchHostFunc", self.handle, _kernels[-1], None)

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def query(self):
        return call("cuStreamQuery", self.handle)

    def synchronize(self):
        call("cuStreamSynchronize", self.handle)


def managed_bytes(size):
    """Memory that both the device and the host may use. It is never freed."""
    address = c_uint64()
    call("cuMemAllocManaged", byref(address), c_size_t(size), 1)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address.value), np.uint8)


class Array:
    """As one of CuPy's. Only kernels, and a host that has waited for them, may use `values`."""

    def __init__(self, values, stream=None, **interface):
        values = np.asarray(values)
        self.values = managed_bytes(values.nbytes).view(values.dtype).reshape(values.shape)
        self.values[...] = values
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (self.values.ctypes.data, False),
            "stream": stream and stream.cuda_stream,
            **interface,
        }
