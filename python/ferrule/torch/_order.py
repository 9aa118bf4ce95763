"""One order on all ranks, for collectives that are made by callbacks and by the program itself.

PyTorch runs a callback on the thread that completes its future, or, if the future is complete
already, at once on the thread that attaches it. Which of the two happens differs from rank to rank.
The second case cannot be changed, so the first is made to give the same order: a callback's
collectives go where the callback was attached.

A `Line` holds what the program has done ahead of a future that is not complete: the collectives
that it has made since, which have not started, and a `Turn` for each future. It handles them one at
a time. A turn completes its future, and lasts until the callbacks have returned. What they do goes
to the turn's own line, so the same holds for callbacks within callbacks.

A callback may wait for something that is behind it in the line. It then gives up its turn, and its
further collectives join the end of the line. Timing has then had a say in their place, so they
cause a warning, or an error if the callback may only have been slow.
"""

import contextlib
import heapq
import itertools
import logging
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from ferrule.torch._stall import POLL_S, StallWatch
from ferrule.torch._threads import Task, Threads

_log = logging.getLogger("ferrule")

# A future gets a mark for each later collective. Past this many, one mark stands for all the rest.
_MOST_MARKS = 32

# The number of collectives that the line had deferred by then, and a number that breaks ties.
Place = tuple[float, int]


class Call(Protocol):
    def is_under_way(self) -> bool: ...

    def has_finished(self) -> bool: ...


class PlaceLost(Exception):
    """Other ranks may have made this collective before calls that have passed it here."""


class _ThreadState(threading.local):
    # The turns that this thread acts in, by the outermost line of each group.
    turns: Mapping["Line", "Turn"] = {}


_thread = _ThreadState()


@contextlib.contextmanager
def _acting_in(turns: Mapping["Line", "Turn"]) -> Iterator[None]:
    _thread.turns = turns
    try:
        yield
    finally:
        del _thread.turns


def in_present_turns(task: Task) -> Task:
    """For another thread to run. What a callback sets in motion is a part of its turn."""
    turns = _thread.turns

    def run() -> None:
        with _acting_in(turns):
            task()

    return run


def note_call(call: Call) -> None:
    """A callback that waits for a call of its own, in whatever group, is not stalled."""
    for turn in _thread.turns.values():
        with turn.line._changed:
            if turn.has_returned:
                continue
            turn.calls = [*(each for each in turn.calls if not each.has_finished()), call]
            if turn.watch is not None:
                turn.watch.reset()


class Turn:
    def __init__(self, line: "Line", place: Place, future: "torch.futures.Future[Any]") -> None:
        self.line, self.place = line, place
        # A turn is part of a cycle, so it lets go of these two and their tensors when it ends.
        self.future: torch.futures.Future[Any] | None = future
        self.calls: list[Call] = []
        self.inner = Line(line.threads, self)
        self.marks = 0
        self.watch: StallWatch | None = None  # Set once the callbacks run.
        self.has_returned = False  # From the callbacks.
        self.is_paused = False  # Until the line has come to `place`.
        self.is_over = False
        self.was_overtaken = False  # By collectives, while its callbacks may have been at work.

    def mark(self, deferred: int) -> None:
        """Callbacks run in the order of attaching, so this one parts the earlier from the later."""
        self.marks += 1
        place = (deferred if self.marks < _MOST_MARKS else math.inf, self.place[1])

        def move(_: object) -> None:
            if _thread.turns.get(self.line.outermost) is self:  # Or the future was complete.
                self.place = place

        if (future := self.future) is not None:
            future.add_done_callback(move)


class Line:
    def __init__(self, threads: Threads, owner: Turn | None = None) -> None:
        self.threads, self._owner = threads, owner
        self.outermost: Line = self if owner is None else owner.line.outermost
        self._changed: threading.Condition = (
            threading.Condition() if owner is None else owner.line._changed
        )
        self._waiting: list[tuple[Place, Task]] = []  # A heap.
        self._to_mark: dict[Turn, None] = {}
        self._deferred = 0
        self._tickets = itertools.count(1)
        self.is_moving = False  # Whether a thread handles what waits.
        self._has_warned = False

    def is_clear(self) -> bool:
        """Whether a collective of this thread may start at once, and need not be recorded."""
        return not self.is_moving and not _thread.turns

    def enter(self, start: Task, is_slow: bool) -> "Line | None":
        """Returns the line that will start the collective, or None if the caller is to, at once.

        A `start` that `is_slow` waits for the other ranks, so it is always left to a line.
        """
        if self.is_clear() and not is_slow:
            return None
        with self._changed:
            line = self._of_this_thread(to_call=True)
            if not line.is_moving and not is_slow:
                return None
            line._deferred += 1
            line._add((line._deferred, 0), start)
            deferred, turns = line._deferred, list(line._to_mark)
            line._to_mark = {turn: None for turn in turns if turn.marks + 1 < _MOST_MARKS}
        for turn in turns:
            turn.mark(deferred)
        return line

    def add_future(self, future: "torch.futures.Future[Any]", wait: Task, complete: Task) -> None:
        """In its turn, has a thread `wait` for the call and then `complete` the future."""
        turns = _thread.turns

        def run() -> None:
            try:
                with _acting_in(turns):
                    wait()
                turn.watch = StallWatch()
                with _acting_in({**turns, self: turn}):
                    complete()
            finally:
                with self._changed:
                    turn.has_returned, turn.future, turn.calls = True, None, []
                    line._to_mark.pop(turn, None)
                    self._changed.notify_all()

        def begin() -> None:
            try:
                self.threads.run(run)
            except RuntimeError:  # No thread can be started, as when the interpreter exits.
                run()
            line._attend(turn)

        with self._changed:
            line = self._of_this_thread(to_call=False)
            turn = Turn(line, (line._deferred, next(line._tickets)), future)
            line._to_mark[turn] = None
            line._add(turn.place, begin)

    def make_way(self) -> None:
        """This thread is about to wait for a collective in this line, so it must not hold it up."""
        turn = _thread.turns.get(self.outermost)
        while turn is not None and turn.line is not self:
            turn = turn.line._owner
        if turn is not None:
            with self._changed:
                turn.is_over = True
                self._changed.notify_all()

    def _of_this_thread(self, to_call: bool) -> "Line":
        turn = _thread.turns.get(self)
        while turn is not None:
            if to_call:
                turn.line._await_place(turn)
                self._check_place(turn)
            if not turn.is_over:
                return turn.inner
            turn = turn.line._owner
        return self

    def _check_place(self, turn: Turn) -> None:
        if turn.was_overtaken:
            raise PlaceLost(
                "a callback held up later collectives for so long that they were let past it, "
                "and it has now made one itself, so the ranks may disagree on their order"
            )
        is_unsure = (turn.is_over and not turn.has_returned) or turn.place[0] == math.inf
        if is_unsure and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "a callback's collective goes behind later ones; the ranks can disagree on their "
                "order if the program makes further collectives before that callback has returned"
            )

    def drain(self) -> None:
        """Waits until the callbacks have had their turns, unless this thread is in one."""
        if not _thread.turns:
            with self._changed:
                self._changed.wait_for(lambda: not self.is_moving)

    def _await_place(self, turn: Turn) -> None:
        """A callback that was attached late lets those things pass that the program did before."""
        if not (turn.is_over or turn.is_paused) and self._is_ahead_of_its_place(turn):
            turn.is_paused = True
            self._add(turn.place, lambda: self._resume(turn))
            self._changed.notify_all()
        self._changed.wait_for(lambda: turn.is_over or not turn.is_paused)

    def _is_ahead_of_its_place(self, turn: Turn) -> bool:
        return bool(self._waiting) and self._waiting[0][0] < turn.place

    def _resume(self, turn: Turn) -> None:
        with self._changed:
            turn.is_paused = False
            self._changed.notify_all()
            self._attend(turn)

    def _add(self, place: Place, step: Task) -> None:
        if not self.is_moving:
            self.threads.run(self._move)  # It waits for the lock, which this thread holds.
            self.is_moving = True
        heapq.heappush(self._waiting, (place, step))

    def _move(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self.is_moving = False
                    return self._changed.notify_all()
                _, step = heapq.heappop(self._waiting)
            step()

    def _attend(self, turn: Turn) -> None:
        """Returns once the turn is over or paused."""
        inner = turn.inner
        with self._changed:
            while not turn.is_over:
                if not inner.is_moving and turn.is_paused:
                    return
                if not inner.is_moving and turn.has_returned:
                    break
                if self._changed.wait(POLL_S) or turn.watch is None:
                    continue
                is_busy = inner.is_moving or any(call.is_under_way() for call in turn.calls)
                if is_busy or not self._waiting:
                    turn.watch.reset()
                elif not turn.has_returned and turn.watch.is_stalled():
                    is_ahead_of_calls = turn.place[0] < self._deferred
                    turn.was_overtaken = is_ahead_of_calls and not turn.watch.is_waiting()
                    break
            turn.is_over, turn.calls = True, []
            self._changed.notify_all()
