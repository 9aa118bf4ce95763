"""What the peers of `GradientAveraging` tell each other in each step, beside their gradients."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

import ferrule
from ferrule.torch._deal import Deal


class Own(NamedTuple):
    """One peer's. The fields cross the wire as numbers, in this order."""

    steps: int
    weight: float  # NaN if it was not given, and 0 for a gradient that is of no use.
    has_overflowed: bool
    loss: float
    pattern: int  # See `FlatGradients.pattern`.
    has_mean: bool  # The buckets have been averaged during the backward pass, and still stand.
    is_spoilt: bool  # That mean holds something that it should not.
    would_overlap: bool


class News:
    """Starts to gather it. All else here waits for that."""

    def __init__(
        self,
        group: ferrule.Communicator,
        own: Own,
        deal: Deal,
        rates: list[float],
        order: list[int],
    ) -> None:
        row = np.array([*own, *deal.bounds(), *rates, *order], np.float64)
        self._rows, self.rank = np.empty((group.size, len(row))), group.rank
        self._cuts = np.cumsum([len(own), 2, len(rates)])
        self.call = group.start.all_gather(row, self._rows)

    @property
    def members(self) -> tuple[ferrule.Peer, ...]:
        return self.call.wait().contributors

    def _part(self, number: int) -> npt.NDArray[np.float64]:
        self.call.wait()
        return self._rows[:, slice(*[0, *self._cuts, None][number : number + 2])]

    def __getitem__(self, field: str) -> npt.NDArray[np.float64]:
        return self._part(0)[:, Own._fields.index(field)]

    def bounds(self) -> list[list[float]]:
        return list(self._part(1).tolist())

    def rates(self) -> list[float]:
        """A member that has gone back to a checkpoint alone has the rates of an earlier step."""
        return list(self._part(2)[self["steps"].argmax()].tolist())

    def order(self) -> list[int]:
        return list(map(int, self._part(3)[0]))

    def factors(self) -> npt.NDArray[np.float64]:
        """For each gradient. A peer that gave no weight has 1, so it need not wait to learn it."""
        weights = self["weight"]
        if np.isnan(weights).any() or not weights.any():
            return np.nan_to_num(weights, nan=1)
        return weights / float(weights.max())

    def are_alike(self) -> bool:
        """Whether the mean over any of the peers is a sound gradient for every parameter."""
        patterns = self["pattern"]
        return bool(self.factors().all() and 0 <= patterns.min() == patterns.max())
