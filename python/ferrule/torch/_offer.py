"""What a sponsor and its followers agree on: the feeds, and what is in them.

The topic that the master names is the *board*. Its first revision is the `Offer`, and each later
one says that a log has filled up. The board is always small, so it is never late. The state is in
feeds of their own, so that a follower takes only the parts that it wants, one after another:

| Feed | Holds |
|---|---|
| frozen | The parameters that no step changes |
| inner | DiLoCo's inner optimiser |
| log *n* | DiLoCo's outer state, and then each mean that the sponsor applies to it |
"""

import zlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ferrule.torch._layout import Fragment
from ferrule.torch._outer import Arrival

TEXT = "text"  # The name of the part of a revision that is no tensor of the state.

_SAMPLES = 1024
_HEADER_BYTES = 4 * 8

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]


class Offer(NamedTuple):
    key: int  # Random. It tells these feeds from any others, of this sponsor too.
    outline: dict[str, str]
    frozen: dict[str, int]  # The fingerprint of each.

    def topic(self, feed: str) -> str:
        return f"feed {self.key:x} {feed}"


def fingerprint(tensor: Tensor) -> int:
    """Of a few of its values. A tensor that differs only in others is left to the sync."""
    flat = tensor.reshape(-1)
    samples = flat[:: len(flat) // _SAMPLES | 1].cpu().resolve_conj()
    dense = torch.empty(len(samples), dtype=samples.dtype, device="cpu").copy_(samples)
    return zlib.crc32(dense.view(torch.uint8).numpy().tobytes())


def name_of_mean(number: int) -> str:
    return f"mean {number}"


def _as_integers(values: Tensor) -> np.ndarray[Any, Any]:
    """So that -0.0 keeps its sign."""
    return values.numpy().view(f"i{values.element_size()}")


def encode(arrival: Arrival) -> Bytes:
    """A mean that is mostly zeros, as with `top_k`, becomes its other values and their places."""
    values, mask = _as_integers(arrival.values), np.empty(0, np.uint8)
    if 2 * np.count_nonzero(values) < len(values):
        is_kept = values != 0
        values, mask = values[is_kept], np.packbits(is_kept)
    header = np.array([*arrival.fragment, len(values), len(arrival.moved)], np.int64)
    parts = header, values, np.array(arrival.moved, np.uint8), mask
    return np.concatenate([part.view(np.uint8) for part in parts])


def decode(encoded: Bytes, dtype: torch.dtype) -> Arrival:
    start, stop, count, flags = encoded[:_HEADER_BYTES].view(np.int64).tolist()
    fragment = Fragment(start, stop)
    kept, moved, mask = np.split(
        encoded[_HEADER_BYTES:], np.cumsum([count * dtype.itemsize, flags])
    )
    values = torch.zeros(fragment.size, dtype=dtype, device="cpu")
    integers = _as_integers(values)
    places = np.unpackbits(mask, count=fragment.size).view(bool) if len(mask) else slice(None)
    integers[places] = kept.view(integers.dtype)
    return Arrival(fragment, values, (moved > 0).tolist())
