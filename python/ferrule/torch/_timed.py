"""DiLoCo in which a round lasts for a time, and each peer makes as many steps as it can."""

import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

import ferrule
from ferrule.torch._cuda import on_device
from ferrule.torch._gradients import Gradients
from ferrule.torch._outer import Outer
from ferrule.torch._rounds import Rounds
from ferrule.torch._run import Run

_log = logging.getLogger("ferrule")


class Timed(Rounds):
    """A peer ends its round inside `step`, once another step would take it past the deadline.

    If it has not done so when the grace is over, a timer's thread takes its place, with an empty
    change. That thread moves the outer weights, the schedule and `steps`, and leaves the model to
    the loop. Whoever touches those, the inner optimiser or the communicator holds the lock.
    """

    counts_each_step = False

    def __init__(
        self, run: Run, outer: Outer, encoding: ferrule.CallOptions, round_s: float, grace_s: float
    ) -> None:
        if run.membership.site.shards > 1:
            raise ferrule.InvalidArgument(
                "`round_seconds` does not go with a site of several shards: they would have to "
                "agree on being late while they are inside PyTorch's collectives"
            )
        super().__init__(run, outer, encoding, inner_steps=1)
        self._round_s, self._grace_s = round_s, grace_s
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._deadline = self._step_began = 0.0
        self._last_step_s = math.inf
        self._put_off: Callable[[], None] | None = None
        self._stands_in = self._has_missed = self._is_released = False
        self._failure: BaseException | None = None

    def _is_between_rounds(self) -> bool:
        return self._outer.own_steps == 0

    def when_safe(self, write: Callable[[], None]) -> None:
        if self._stands_in:
            self._put_off, self._has_missed = write, True
        else:
            write()

    def after_entry(self) -> None:
        with self._lock:
            if not self._stands_in:
                super().after_entry()
                self._start_clock()

    def before_first_step(self, gradients: Gradients) -> None:
        with self._lock:
            if not self._has_missed:
                super().before_first_step(gradients)

    def before_loop_call(self) -> None:
        raise ferrule.InvalidArgument(
            "with `round_seconds` the peers make different numbers of steps, so a loop cannot "
            "make calls on `communicator`"
        )

    def _unlocked(self, closure: Callable[[], object]) -> object:
        self._lock.release()
        try:
            return closure()
        finally:
            self._lock.acquire()

    def update(self, gradients: Gradients) -> None:
        training = self._training
        with self._lock:
            gradients.are_stale |= self._catch_up()
            if gradients.closure is not None and not gradients.are_applied:
                gradients.closure = functools.partial(self._unlocked, gradients.closure)
            self._step_alone(gradients)
            if not self._catch_up() and not gradients.are_stale and not gradients.are_counted:
                self._add_work(gradients)
                self._outer.own_steps += 1
                training.schedules.advance_to(training.steps + self._outer.own_steps)
            # One long pause, such as an evaluation, says nothing about the next step.
            now, before = time.monotonic(), self._last_step_s
            self._last_step_s = now - self._step_began
            if now + min(before, self._last_step_s) >= self._deadline:
                self._end_round()
            self._step_began = time.monotonic()

    def count_step(self) -> None:
        """Only the end of a round moves `steps`, so that all peers see the same."""

    def _catch_up(self) -> bool:
        """Returns whether the model was of a round that the run has ended without it."""
        failure, self._failure = self._failure, None
        has_missed, self._has_missed = self._has_missed, False
        write, self._put_off = self._put_off, None
        if write is not None:
            write()
        if has_missed:
            _log.warning("this peer was late for a round, so it goes on from the run's weights")
            self._outer.begin_round()
        if failure is not None:
            raise failure
        return has_missed

    def _start_clock(self) -> None:
        self._stop_clock()
        self._deadline = time.monotonic() + self._round_s
        self._step_began = self._step_began or time.monotonic()
        if not self._is_released:
            self._timer = threading.Timer(self._round_s + self._grace_s, self._stand_in)
            self._timer.name, self._timer.daemon = "ferrule-round", True
            self._timer.start()

    def _stop_clock(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()

    def _stand_in(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():
                return
            self._stands_in = True
            try:
                with on_device(self._training.device), self._run.at_work():
                    self._end_round()
            except BaseException as error:
                self._failure = error
            finally:
                self._stands_in = False

    def _end_round(self) -> None:
        training, outer = self._training, self._outer
        self._stop_clock()
        self._run.poll_for_followers(self._run.sync())
        self._run.admit_guests()
        mean = self._empty_mean(outer, training.steps) if self._stands_in else self._mean_of(0)
        self._step_together(mean)
        total = mean.total_steps()
        training.steps += total
        training.schedules.advance_to(training.steps)
        if not self._stands_in:
            outer.begin_round()
        elif total:
            self._has_missed = True
        self._run.admit()
        self._start_clock()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        with self._lock:
            if self._has_missed:
                self._outer.begin_round()
            yield

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        with self._lock:
            yield
            self._put_off, self._has_missed = None, False

    def hand_in(self) -> None:
        with self._lock:
            self._catch_up()
            if self._outer.own_steps:
                self._end_round()

    def finish(self, timeout_s: float) -> None:
        self.release()
        with self._run.membership.aborting_after(timeout_s), self._lock:
            super().finish(timeout_s)

    def _unshared_steps(self) -> int:
        return self._outer.own_steps

    def release(self) -> None:
        self._is_released = True
        self._stop_clock()
