"""Arrays in memory that the peers of one host map."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from ferrule import _native
from ferrule._errors import InvalidArgument

Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

_MOST_BYTES = 2**62


class _Owner:
    """Shows a buffer's bytes to NumPy, whose arrays then keep it alive."""

    def __init__(self, size: int) -> None:
        self._buffer = _native.SharedBuffer.allocate(max(size, 1))
        place = self._buffer.address(), False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": place}


def shared_bytes(shape: Shape, item_size: int) -> tuple[npt.NDArray[np.uint8], tuple[int, ...]]:
    """Enough bytes for that shape, and the shape as a tuple."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise InvalidArgument(f"the shape {shape!r} is not made of whole numbers") from None
    size = math.prod(sizes) * item_size
    if min(sizes, default=0) < 0 or size > _MOST_BYTES:
        raise InvalidArgument(f"the shape {sizes} is negative, or too large for any memory")
    return np.asarray(_Owner(size)), sizes


def shared_array(shape: Shape, dtype: npt.DTypeLike = np.float32) -> npt.NDArray[Any]:
    """An array of zeros that the peers of this host read without any copy.

    It holds a descriptor, and a forked child shares it with its parent.
    """
    kind = np.dtype(dtype)
    if kind.hasobject or kind.itemsize == 0:
        raise InvalidArgument(f"an array of {kind} cannot be shared")
    data, sizes = shared_bytes(shape, kind.itemsize)
    return data.view(kind).reshape(sizes)
