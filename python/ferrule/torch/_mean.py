"""The weighted mean of the peers' changes to one fragment, on its way through the network."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

import ferrule
from ferrule.torch._layout import Fragment
from ferrule.torch._outer import Arrival, Outer
from ferrule.torch._sync import wait_for_all

# What each peer tells the others.
_WORK, _OWN_STEPS, _STEPS, _WANTS_SYNC, _COLUMNS = range(5)


class Mean:
    """The change is in `outer.change`, and `options` say how it is sent.

    With `out`, the change stays as it is. Otherwise the sum takes its place, and `measure` makes it
    again if the calls have to be repeated.
    """

    def __init__(
        self,
        outer: Outer,
        fragment: Fragment,
        work: float,
        steps: int,
        options: ferrule.CallOptions,
        *,
        wants_sync: bool = False,
        out: Tensor | None = None,
        measure: Callable[[], object] = lambda: None,
    ) -> None:
        self.fragment, self._measure = fragment, measure
        self._own, self._moved = (work, outer.own_steps, steps, wants_sync), outer.moved(fragment)
        self._change = outer.change[: fragment.size]
        self._sum = self._change if out is None else out
        self._options: ferrule.CallOptions = {**options, "scale": work}
        if outer.residual is not None and work > 0:
            self._options["residual"] = fragment.of(outer.residual)
        self.calls: list[ferrule.Pending] = []
        self._is_fresh = False
        self._arrival: Arrival | None = None

    def start(self, group: ferrule.Communicator) -> None:
        """Nothing here waits, so the peers' news travels beside their changes and not before."""
        self._members = group.members
        # Each peer fills in its own row. Unlike a gather, a sum goes on when a peer is lost.
        self._news = np.zeros((len(self._members), _COLUMNS))
        self._news[group.rank] = self._own
        self._movers = np.array(self._moved, np.uint8) * (self._own[_WORK] > 0)
        reduce = group.start.all_reduce
        self.calls = [
            reduce(self._news, on_peer_loss="retry"),
            reduce(self._movers, "max", on_peer_loss="retry"),
            reduce(self._change, "premul_sum", out=self._sum, **self._options),
        ]
        self._is_fresh, self._arrival = True, None

    def begin(self, group: ferrule.Communicator) -> list[ferrule.Pending]:
        """For `Run.commit`, which calls it again until all shards of a site have the same sites."""
        if self.calls and not self._is_fresh:
            # A call that resumes mixes contributors anyway, and has used up its residual.
            stands = self._options["on_peer_loss"] == "resume" and self.has_succeeded()
            if stands or not self.is_of_one_step():
                return [group.start.barrier(on_peer_loss="retry")]
            self._measure()
            self.calls = []
        if not self.calls:
            self.start(group)
        self._is_fresh = False
        return self.calls

    def has_succeeded(self) -> bool:
        """Waits for the calls."""
        try:
            wait_for_all(self.calls)
        except ferrule.Error:
            return False
        return True

    def is_of_one_step(self) -> bool:
        """It is not if some members have loaded a checkpoint, and others have not."""
        try:
            heard = self.calls[0].wait().contributors
        except ferrule.Error:
            return True
        return len(set(self._column(_STEPS, heard))) == 1

    def _column(self, column: int, peers: tuple[ferrule.Peer, ...]) -> list[float]:
        values = dict(zip(self._members, self._news[:, column].tolist(), strict=True))
        return [values[peer] for peer in peers]

    def _ranges(self) -> tuple[ferrule.ReducedRange, ...]:
        report = self.calls[-1].wait()
        return report.ranges or (ferrule.ReducedRange(0, self.fragment.size, report.contributors),)

    # The calls must have succeeded for those below.

    def contributors(self) -> tuple[ferrule.Peer, ...]:
        peers = max((each.contributors for each in self._ranges()), key=len)
        return tuple(
            peer for peer, work in zip(peers, self._column(_WORK, peers), strict=True) if work
        )

    def total_steps(self) -> int:
        return round(sum(self._column(_OWN_STEPS, self.contributors())))

    def anyone_wants_sync(self) -> bool:
        return bool(self._news[:, _WANTS_SYNC].any())

    def arrival(self) -> Arrival:
        if self._arrival is None:
            heard = self.calls[0].wait().contributors
            for each in self._ranges():
                # A peer may have died with a part of its change through, and its news not.
                works = self._column(_WORK, tuple(n for n in each.contributors if n in heard))
                total = sum(works) * (len(each.contributors) / len(works))
                self._sum[each.offset : each.offset + each.count].div_(total or float("inf"))
            self._arrival = Arrival(self.fragment, self._sum, (self._movers > 0).tolist())
        return self._arrival
