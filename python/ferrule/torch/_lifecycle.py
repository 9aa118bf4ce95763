"""How a peer's training state relates to the run's, and the events that change that."""

import enum


class Phase(enum.IntEnum):
    """A later phase counts for more than any number of steps. The values cross the wire."""

    BROKEN = 0  # The state is a mixture of two.
    FRESH = 1  # The state is the program's own, and no run has accepted it.
    ADMITTED = 2  # The peer got a live run's state, but its program may since have loaded another.
    MEMBER = 3  # The peer has founded the run, or has synced again since it was admitted.


class Lifecycle:
    def __init__(self) -> None:
        self._phase = Phase.FRESH

    @property
    def phase(self) -> Phase:
        return self._phase

    def start_over(self) -> None:
        """The state no longer counts as the run's. Only a sync mends one that is broken."""
        self._phase = min(self._phase, Phase.FRESH)

    def mark_broken(self) -> None:
        """A sync has overwritten a part of the state, and may never install the rest."""
        self._phase = Phase.BROKEN

    def complete_sync(self, joins_a_run: bool) -> None:
        """A sync has installed the whole state."""
        self._phase = Phase.ADMITTED if joins_a_run else Phase.MEMBER
