"""Finds the memory of an array, or refuses an array whose bytes are not plainly its values."""

import sys
from typing import Any, TypeAlias

import numpy as np

from ferrule._errors import InvalidArgument

# A NumPy array, a PyTorch tensor, or an object with the buffer protocol.
Array: TypeAlias = Any

# The address, the count, the type, the CUDA device or None, and what keeps the memory alive.
Lent: TypeAlias = tuple[int, int, int, Any, object]

_NAMES = (
    "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64".split()
)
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


def lend(array: Array, role: str, writes: bool) -> Lent:
    if not isinstance(array, np.ndarray):
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(array, torch.Tensor):
            return _lend_tensor(torch, array, role)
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


def add_stream(options: dict[str, Any], *lents: Lent | None) -> None:
    """Work on a device starts behind PyTorch's current stream."""
    for lent in lents:
        if lent is not None and lent[3] is not None:
            options["stream"] = sys.modules["torch"].cuda.current_stream(lent[3]).cuda_stream
            return
