"""The memory that a call uses, and whether two calls share any."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ferrule.torch._staging import unwrapped

# For strides so intricate that this many steps do not decide, the views count as overlapping.
_MOST_STEPS: Any = 100_000


class Extent(NamedTuple):
    storage: int  # Its address.
    start: int
    end: int
    is_written: bool
    gaps: Tensor | None  # The tensor, unless it fills all from `start` to `end`.


def extents_of(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> list[Extent]:
    extents = []
    for tensors, is_written in ((reads, False), (writes, True)):
        for tensor in map(unwrapped, tensors):
            if tensor.layout is not torch.strided or not (size := tensor.nbytes):
                continue
            start, width, gaps = tensor.data_ptr(), tensor.element_size(), None
            if not tensor.is_contiguous():
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                size = (1 + sum((count - 1) * stride for count, stride in steps)) * width
                gaps = tensor
            storage = start - int(tensor.storage_offset()) * width
            extents.append(Extent(storage, start, start + size, is_written, gaps))
    return extents


def conflict(one: Extent, other: Extent) -> bool:
    if not (one.is_written or other.is_written) or one.end <= other.start or other.end <= one.start:
        return False
    if one.gaps is None and other.gaps is None:
        return True
    try:
        return bool(np.shares_memory(_bytes_of(one), _bytes_of(other), _MOST_STEPS))
    except RuntimeError:
        return True


def _bytes_of(extent: Extent) -> Any:
    """An array that is never read, so the memory may be on any device."""
    shape, strides = [extent.end - extent.start], [1]
    if extent.gaps is not None:
        width = extent.gaps.element_size()
        shape = [*extent.gaps.shape, width]
        strides = [*(stride * width for stride in extent.gaps.stride()), 1]
    layout = {
        "version": 3,
        "typestr": "|u1",
        "data": (extent.start, True),
        "shape": tuple(shape),
        "strides": tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))
