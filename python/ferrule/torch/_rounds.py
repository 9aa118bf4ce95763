"""Plain DiLoCo, and what its other forms share with it."""

import logging
import time

import ferrule
from ferrule.torch._gradients import Gradients
from ferrule.torch._layout import Fragment
from ferrule.torch._mean import Mean
from ferrule.torch._outer import Arrival, Outer
from ferrule.torch._run import Method, Run
from ferrule.torch._sync import wait_for_all

_log = logging.getLogger("ferrule")

# What `top_k` holds back fades, since it belongs to weights that the run has left behind.
_SPARSE_RESIDUAL_DECAY = 0.95


class Rounds(Method):
    """The peers stop after every `inner_steps` steps, and wait for the mean of their changes."""

    has_guests_in_mean = True

    def __init__(
        self, run: Run, outer: Outer, encoding: ferrule.CallOptions, inner_steps: int
    ) -> None:
        super().__init__(run)
        self._outer, self._inner_steps = outer, inner_steps
        # No copy is kept to undo a call. The change can be measured again, but a residual cannot.
        policy = "fail" if outer.residual is None else "resume"
        self._options: ferrule.CallOptions = {**encoding, "on_peer_loss": policy, "restore": False}

    def after_entry(self) -> None:
        """Founders that began with other outer weights than the run's have not trained on them."""
        if self._is_between_rounds() and not self._run.has_stepped:
            self._outer.begin_round()

    def _is_between_rounds(self) -> bool:
        return self._training.steps % self._inner_steps == 0 and not self._outer.is_pending

    def before_first_step(self, gradients: Gradients) -> None:
        if not self._is_between_rounds() or self._outer.is_at_start():
            return
        if self._run.is_newcomer:
            self._outer.begin_round()
            gradients.are_stale = True
        else:
            self._outer.take_from_model()

    def update(self, gradients: Gradients) -> None:
        self._admit()
        self._step_alone(gradients)
        self._add_work(gradients)
        self._after_step()

    def _admit(self) -> None:
        self._run.admit()

    def _step_alone(self, gradients: Gradients) -> None:
        inner = self._training.inner.optimizer
        if not gradients.are_applied:
            gradients.are_applied = True
            with self._run.background.sponsor.stepping():
                if gradients.closure is not None:
                    inner.step(gradients.evaluate)
                elif not gradients.are_stale and not gradients.have_overflowed:
                    inner.step()

    def _add_work(self, gradients: Gradients) -> None:
        if not gradients.are_counted:
            gradients.are_counted = True
            weight = 1 if gradients.weight is None else gradients.weight
            self._outer.work = [work + weight for work in self._outer.work]

    def _after_step(self) -> None:
        if (self._training.steps + 1) % self._inner_steps == 0:
            self._end_round()

    def _end_round(self) -> None:
        """Wherever an eviction cuts this short, it can be run again from its start."""
        self._run.poll_for_followers(self._run.sync())
        self._run.admit_guests()
        self._step_together(self._mean_of(0))
        self._outer.begin_round()

    def attend_mean(self, twin: Outer, steps: int) -> None:
        mean = self._empty_mean(twin, steps)
        self._run.commit(mean.begin)
        twin.step(mean.arrival())

    def _empty_mean(self, outer: Outer, steps: int) -> Mean:
        outer.change.zero_()
        return Mean(outer, outer.layout.whole, 0, steps, self._options, measure=outer.change.zero_)

    def _measure(self, number: int) -> tuple[Fragment, float]:
        """Returns that fragment, and how much this peer's change to it counts."""
        fragment = self._outer.fragments[number]
        if not self._run.is_finite(self._outer.measure_change(fragment)):
            raise ferrule.Error("this peer's weights are not finite, so it leaves the run")
        return fragment, self._run.membership.site.mean(
            self._outer.work[number]
        ) / self._inner_steps

    def _mean_of(self, number: int, wants_sync: bool = False) -> Mean:
        outer = self._outer
        fragment, work = self._measure(number)
        outer.carry_residual(
            number, work, _SPARSE_RESIDUAL_DECAY if "top_k" in self._options else 1
        )
        return Mean(
            outer,
            fragment,
            work,
            self._training.steps,
            self._options,
            wants_sync=wants_sync,
            # If it has trained on and diverged meanwhile, it leaves at its next turn.
            measure=lambda: outer.measure_change(fragment).nan_to_num_(0, 0, 0),
        )

    def _step_together(self, mean: Mean) -> None:
        self._run.commit(mean.begin)
        self._apply(mean)

    def _apply(self, mean: Mean) -> None:
        self._run.contributors = mean.contributors()
        self._step_outer(mean.arrival())

    def _step_outer(self, arrival: Arrival) -> None:
        with self._run.background.sponsor.applying(arrival):
            self._outer.step(arrival)

    def check_hand_in(self) -> None:
        if any(vote[0] for vote in self._run.membership.site.vote(self._run.has_loop_calls)):
            raise ferrule.InvalidArgument(
                "`hand_in` does not go with a loop that makes calls on `communicator`: the members "
                "would make theirs while this peer waits for the end of the round"
            )

    def hand_in(self) -> None:
        """Goes through empty steps, until all of this peer's work is on its way."""
        while any(map(self._run.membership.site.mean, self._outer.work)):
            self._admit()
            self._after_step()
            self._training.steps += 1
            self._training.schedules.advance_to(self._training.steps)

    def finish(self, timeout_s: float) -> None:
        """Ends on the outer weights, so the steps of an unfinished round are dropped."""
        if dropped := self._unshared_steps():
            _log.warning("closing drops this peer's last %d steps, which no mean includes", dropped)
        self._outer.begin_round()

    def _unshared_steps(self) -> int:
        return self._training.steps % self._inner_steps if any(self._outer.work) else 0

    def _land_last(self, mean: Mean, timeout_s: float) -> None:
        """Applies a mean that is in flight, if it arrives in time. It is never sent again."""
        deadline = time.monotonic() + timeout_s

        def land(group: ferrule.Communicator) -> tuple[ferrule.Peer, ...]:
            if not all(call.ready(deadline - time.monotonic()) for call in mean.calls):
                _log.warning("leaving without the last outer step, which has not arrived in time")
                group.abort()
                return ()
            return wait_for_all(mean.calls)[-1].contributors if mean.is_of_one_step() else ()

        if self._run.membership.conclude(land):
            self._apply(mean)
