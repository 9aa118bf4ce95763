"""Streaming DiLoCo: the fragments of the model take turns, and cross while the peers train on."""

import contextlib
from collections.abc import Iterator

import ferrule
from ferrule.torch._mean import Mean
from ferrule.torch._outer import Outer
from ferrule.torch._rounds import Rounds
from ferrule.torch._run import Run
from ferrule.torch._sync import Sync

# How far a model moves to the new outer weights. Going all the way loses the steps of the delay.
# Going half of it, as the paper does, leaves the peers so far apart that it costs 2% of the loss.
_PULL = 0.75
_ROUNDS_BETWEEN_SYNCS = 32  # Each makes the peers wait, and finds outer weights that differ.


class Streaming(Rounds):
    """A fragment is sent once in a round, and its mean is applied `delay` steps later.

    At most one is in flight. Nothing waits for the network unless that one is late or the members
    change, so unlike a plain round a turn does not begin with a sync.
    """

    has_guests_in_mean = False

    def __init__(
        self, run: Run, outer: Outer, encoding: ferrule.CallOptions, inner_steps: int, delay: int
    ) -> None:
        super().__init__(run, outer, encoding, inner_steps)
        self._options["on_peer_loss"] = "resume"
        self._delay, count = delay, len(outer.fragments)
        # The number of the fragment that is sent after each step of a round that has one.
        self._turns = {(n + 1) * inner_steps // count % inner_steps: n for n in range(count)}
        self._in_flight: tuple[Mean, ferrule.Pending] | None = None
        self._is_outdated = False  # A checkpoint has been loaded since it was sent.
        self._has_loaded = False  # Since the last turn, so its outer weights may be other ones.
        self._synced_with: tuple[ferrule.Peer, ...] = ()  # Empty if the next turn needs a sync.

    def _is_between_rounds(self) -> bool:
        return not any(self._outer.work) and self._outer.arrival is None

    def after_sync(self, sync: Sync) -> None:
        self._synced_with = sync.members

    def after_entry(self) -> None:
        """Until its first turn, a program may still change what it has entered with."""
        super().after_entry()
        self._synced_with = ()

    def _admit(self) -> None:
        """A follower comes in at the start of a step with a turn, which leaves it the most time to
        fetch the last mean. That has landed by then, unless `delay` is as long as it can be."""
        run, is_turn = self._run, (self._training.steps + 1) % self._inner_steps in self._turns
        if is_turn and self._is_outdated:
            self._receive()
        if is_turn and run.follower_waits:
            self._land(_PULL)
            run.someone_waits = True
        run.admit()

    def _after_step(self) -> None:
        step = self._training.steps + 1
        if self._is_outdated:
            self._receive()
        if (step - self._delay) % self._inner_steps in self._turns:
            self._land(_PULL)
        if step % self._inner_steps not in self._turns:
            return
        if not self._synced_with and self._run.sync().is_behind:
            return self._after_step()  # It is now at the members' step, and at their turn.
        is_due = step % (_ROUNDS_BETWEEN_SYNCS * self._inner_steps) == 0
        self._send(self._turns[step % self._inner_steps], is_due or self._has_loaded)
        # A newcomer comes in at the next step, and nothing may be in flight then.
        if self._delay == 0 or self._run.someone_waits:
            self._land(pull=1)

    def _send(self, number: int, wants_sync: bool) -> None:
        group = self._run.membership.communicator
        mean = self._mean_of(number, wants_sync)
        mean.start(group)
        self._in_flight = mean, group.start.count_waiting()
        self._outer.work[number], self._has_loaded = 0, False

    def _receive(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        is_outdated, self._is_outdated = self._is_outdated, False
        if in_flight is None:
            return
        mean, poll = in_flight
        members = self._run.commit(mean.begin, poll)
        if members != self._synced_with or not mean.is_of_one_step() or mean.anyone_wants_sync():
            self._synced_with = ()
        if mean.is_of_one_step() and not is_outdated:
            self._run.contributors, self._outer.arrival = mean.contributors(), mean.arrival()

    def _land(self, pull: float) -> None:
        self._receive()
        arrival, self._outer.arrival = self._outer.arrival, None
        if arrival is not None:
            self._step_outer(arrival)
            self._outer.pull_model(arrival.fragment, pull)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """The change is gone from its buffer, so the state holds the mean instead."""
        if self._in_flight is not None and not self._is_outdated:
            mean = self._in_flight[0]
            if mean.has_succeeded() and mean.is_of_one_step():
                self._outer.arrival = mean.arrival()
        yield

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        if self._in_flight is not None:
            self._in_flight[0].has_succeeded()  # It writes the residual.
        yield
        self._is_outdated, self._has_loaded = self._in_flight is not None, True

    def finish(self, timeout_s: float) -> None:
        in_flight, self._in_flight = self._in_flight, None
        arrival, self._outer.arrival = self._outer.arrival, None
        try:
            if in_flight is not None and not self._is_outdated:
                self._land_last(in_flight[0], timeout_s)
            elif arrival is not None:
                self._step_outer(arrival)
        finally:
            super().finish(timeout_s)
