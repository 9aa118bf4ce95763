"""Where each parameter lies in DiLoCo's flat tensors, and how those are cut up."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.torch._tensors import reals

_PIECE = 2**18  # Values. Temporary tensors of this size stay in the cache, and need no new pages.


class Fragment(NamedTuple):
    """A range of the flat tensors, which begins and ends with a row of a parameter."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.stop]


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts tensors of one shape alike."""
    rows = max(_PIECE * len(tensors[0]) // max(tensors[0].numel(), 1), 1)
    return zip(*(each.split(rows) for each in tensors), strict=True)


def is_nonzero(tensor: Tensor) -> bool:
    return any(piece.any() for (piece,) in pieces(tensor))


class Layout:
    """The parameters lie in the order in which they are given."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self.parameters = parameters
        self.sizes = {name: reals(each).numel() for name, each in parameters.items()}
        self._starts = [0, *itertools.accumulate(self.sizes.values())]
        self.whole = Fragment(0, self._starts[-1])

    def cut(self, count: int) -> list[Fragment]:
        """Into fragments that are as equal as the rows allow."""
        shards = [torch.atleast_1d(reals(each)) for each in self.parameters.values()]

        def start_of_row(place: int) -> int:
            if place == self.whole.stop:
                return place
            index = bisect.bisect_right(self._starts, place) - 1
            return place - (place - self._starts[index]) % math.prod(shards[index].shape[1:])

        ends = (start_of_row(self.whole.stop * number // count) for number in range(count + 1))
        return list(itertools.starmap(Fragment, itertools.pairwise(ends)))

    def rows(self, fragment: Fragment, *flats: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yields the rows that each parameter has in the fragment, if it has any, followed by
        their part of each flat tensor. Those begin where the fragment does."""
        bounds = itertools.pairwise(self._starts)
        for parameter, (first, end) in zip(self.parameters.values(), bounds, strict=True):
            start, stop = max(first, fragment.start), min(end, fragment.stop)
            if start < stop:
                shard = torch.atleast_1d(reals(parameter))
                width = (end - first) // len(shard)
                shard = shard[(start - first) // width : (stop - first) // width]
                here = slice(start - fragment.start, stop - fragment.start)
                yield shard, *(flat[here].view(shard.shape) for flat in flats)
