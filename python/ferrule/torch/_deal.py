"""Deals the places of the run's sequence of samples to the peers, like cards around a table."""

from collections.abc import Sequence

import ferrule


class Deal:
    """From `start` on, the peer of rank `r` among `P` has the places `start + r + k * P`.

    So a peer can draw any number ahead without asking. When the members change, they deal anew
    from behind the last row that any of them is known to have drawn from.
    """

    def __init__(self) -> None:
        self._start, self._drawn, self._furthest = 0, 0, 0
        self._members: tuple[ferrule.Peer, ...] = ()
        self._rank = 0

    @property
    def end(self) -> int:
        """No place from here on is known to have been drawn."""
        return max(self._furthest, self._start + self._drawn * len(self._members))

    def draw(self) -> int:
        self._drawn += 1
        return self._start + (self._drawn - 1) * len(self._members) + self._rank

    def skip_to(self, place: int) -> None:
        if place > self.end:
            self._start, self._drawn = place, 0

    def bounds(self) -> tuple[int, int]:
        return self._start, self.end

    def agree(
        self, bounds: Sequence[Sequence[float]], members: tuple[ferrule.Peer, ...], rank: int
    ) -> None:
        """Every member calls it with the bounds of all, and has not drawn since its own."""
        self._furthest = int(max(end for _, end in bounds))
        if members != self._members or any(start != self._start for start, _ in bounds):
            self._start, self._drawn = self._furthest, 0
            self._members, self._rank = members, rank
