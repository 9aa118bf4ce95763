"""DiLoCo in which a round's change crosses the network during the next round."""

import contextlib
from collections.abc import Iterator

import torch

import ferrule
from ferrule.torch._mean import Mean
from ferrule.torch._outer import Outer
from ferrule.torch._rounds import Rounds
from ferrule.torch._run import Run
from ferrule.torch._sync import Sync


class Overlapped(Rounds):
    """Each peer starts the next round from the outer step that its own change would cause.

    It needs its change again to measure the next one, so the sum has a buffer of its own.
    """

    def __init__(
        self, run: Run, outer: Outer, encoding: ferrule.CallOptions, inner_steps: int
    ) -> None:
        super().__init__(run, outer, encoding, inner_steps)
        self._options["on_peer_loss"] = "retry"
        self._sum = torch.zeros_like(outer.change)
        self._in_flight: Mean | None = None

    def after_sync(self, sync: Sync) -> None:
        if sync.roles.behind or sync.roles.is_founding:
            self._drop()  # Not every member is in those calls.

    def _drop(self) -> None:
        if self._in_flight is not None:
            self._in_flight.has_succeeded()
        self._in_flight = None

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        for call in self._in_flight.calls if self._in_flight else ():
            call.ready(float("inf"))  # It reads the change.
        before = self._training.progress
        yield
        if self._training.progress != before:
            self._drop()

    def _pending_mean(self) -> Mean:
        outer = self._outer
        return Mean(outer, outer.layout.whole, outer.pending_work, 0, self._options, out=self._sum)

    def _empty_mean(self, outer: Outer, steps: int) -> Mean:
        self._drop()  # A guest that was evicted may have left the sum lent to its old calls.
        return Mean(outer, outer.layout.whole, 0, 0, self._options, out=self._sum)

    def _end_round(self) -> None:
        run, outer = self._run, self._outer
        run.sync()
        has_had_a_round = run.follower_waits  # To fetch the last mean, and none is owed since.
        owed, self._in_flight = self._in_flight, None
        if outer.is_pending:
            owed = owed or self._pending_mean()
        run.contributors = run.commit(owed.begin if owed else lambda _: [])
        _, work = self._measure(0)
        if owed:
            self._apply(owed)
        outer.begin_round(is_pending=True)
        outer.pending_work = work
        if has_had_a_round:
            run.admit_guests()
        # A newcomer starts from the outer weights, so none may be owed when it comes in.
        if run.someone_waits or run.follower_waits or run.has_guests:
            self._step_together(self._pending_mean())
            outer.begin_round()
        else:
            self._in_flight = self._pending_mean()
            self._in_flight.start(run.membership.communicator)

    def finish(self, timeout_s: float) -> None:
        mean, self._in_flight = self._in_flight, None
        try:
            if mean is not None:
                self._outer.is_pending = False
                self._land_last(mean, timeout_s)
        finally:
            super().finish(timeout_s)

    def _unshared_steps(self) -> int:
        """A change that is pending and not in flight is one that a resume has not sent yet."""
        return super()._unshared_steps() + self._outer.is_pending * self._inner_steps
