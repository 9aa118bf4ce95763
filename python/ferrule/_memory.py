"""Finds the memory of an array, or refuses an array whose bytes are not plainly its values."""

import math
import sys
from typing import Any, TypeAlias

import numpy as np

from ferrule._errors import InvalidArgument

# A NumPy array, a PyTorch tensor, or anything with the buffer protocol or the CUDA array interface.
Array: TypeAlias = Any

# The address, the count, the type, the CUDA device or None, and what keeps the memory alive.
Lent: TypeAlias = tuple[int, int, int, Any, Any]

# In place of the device of an array that is no tensor, since its interface does not name one.
FOREIGN_DEVICE = "cuda"

_NAMES = (
    "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 "
    "float8_e4m3fn float8_e5m2"
).split()
_type_numbers: dict[object, int] = {}


def _type_number(dtype: object, role: str) -> int:
    if dtype not in _type_numbers:
        # A NumPy type of the other byte order prints as ">f4", and so is not found.
        name = str(dtype).removeprefix("torch.")
        if name not in _NAMES:
            raise InvalidArgument(
                f"the {role} is of type {name}, and not one of {', '.join(_NAMES)}"
            )
        _type_numbers[dtype] = _NAMES.index(name)
    return _type_numbers[dtype]


def _lend_tensor(torch: Any, tensor: Any, role: str) -> Lent:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InvalidArgument(f"the {role} is sparse or nested; use `to_dense()`")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgument(f"the {role} is a {type(tensor).__name__}; pass the tensor it wraps")
    if not tensor.is_cpu and not tensor.is_cuda:
        raise InvalidArgument(f"the {role} is on {tensor.device}, and not on the CPU or CUDA")
    number = _type_number(tensor.dtype, role)
    if not tensor.is_contiguous():
        raise InvalidArgument(f"the {role} is not contiguous; use `contiguous()`")
    if tensor.is_neg():
        raise InvalidArgument(f"the {role} is a negated view; use `resolve_neg()`")
    storage, count, size = tensor.untyped_storage(), tensor.numel(), tensor.element_size()
    if count and storage.nbytes() < (tensor.storage_offset() + count) * size:
        raise InvalidArgument(f"the storage of the {role} has been freed")
    if tensor.data_ptr() % size:
        raise InvalidArgument(f"the {role} is not aligned; use `clone()`")
    # The storage is kept, since the tensor can be pointed at another.
    return tensor.data_ptr(), count, number, tensor.device if tensor.is_cuda else None, storage


def _is_in_c_order(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int) -> bool:
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != item_size:
            return False
        item_size *= length
    return True


def _lend_device_array(array: Any, interface: Any, role: str, writes: bool) -> Lent:
    try:
        dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
        address, is_read_only = int(interface["data"][0]), interface["data"][1]
        strides = interface.get("strides")
        is_contiguous = strides is None or _is_in_c_order(shape, tuple(strides), dtype.itemsize)
        if min(address, *shape, 0) < 0:
            raise ValueError("its address or a length is negative")
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"the `__cuda_array_interface__` of the {role} is malformed: {error!r}"
        ) from None
    if interface.get("mask") is not None:
        raise InvalidArgument(f"the {role} is a masked array")
    # The interface shows a type that NumPy lacks, such as bfloat16, as raw bytes.
    number = _type_number(getattr(array, "dtype", dtype) if dtype.kind == "V" else dtype, role)
    count = math.prod(shape)
    if count and not is_contiguous:
        raise InvalidArgument(f"the {role} is not contiguous in C order; use `ascontiguousarray`")
    if address % dtype.itemsize:
        raise InvalidArgument(f"the {role} is not aligned; use `copy()`")
    if writes and is_read_only:
        raise InvalidArgument(f"the {role} is read-only")
    return address, count, number, FOREIGN_DEVICE, array


def lend(array: Array, role: str, writes: bool) -> Lent:
    if not isinstance(array, np.ndarray):
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(array, torch.Tensor):
            return _lend_tensor(torch, array, role)
        if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
            return _lend_device_array(array, interface, role, writes)
        try:
            array = np.asarray(memoryview(array))
        except (TypeError, ValueError):
            kind = type(array).__name__
            raise InvalidArgument(f"the {role} is a {kind}, and not an array or a tensor") from None
    if hasattr(array, "mask"):
        raise InvalidArgument(f"the {role} is a masked array; use `filled()`")
    number, flags = _type_number(array.dtype, role), array.flags
    if not flags.c_contiguous:
        raise InvalidArgument(f"the {role} is not contiguous in C order; use `ascontiguousarray`")
    if not flags.aligned:
        raise InvalidArgument(f"the {role} is not aligned; use `copy()`")
    if writes and not flags.writeable:
        raise InvalidArgument(f"the {role} is read-only")
    return array.ctypes.data, array.size, number, None, array
