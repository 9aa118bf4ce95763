"""Starts to average each bucket while the backward pass works on the next.

The wrapper cannot see which backward pass is the last of a step, or whether the loop will change
the gradients afterwards. So it watches the steps, and overlaps only while they repeat themselves
and the loop leaves the gradients alone.

A gradient that comes after its bucket has gone is mended by averaging again. Every member then has
had one mean of what it held at some point of the step, and the mean of that mean plus the later
gradients is the mean of all. Nothing can take a gradient out again, so if the loop changes or drops
one that has gone, the step is spoilt.
"""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

import ferrule
from ferrule.torch._buckets import Buckets
from ferrule.torch._flat_gradients import FlatGradients, Mark
from ferrule.torch._loop_communicator import own_calls
from ferrule.torch._sync import wait_for_all

_log = logging.getLogger("ferrule")


class Outcome(NamedTuple):
    """Of a step, on this peer."""

    has_mean: bool  # Its gradients are the mean that the buckets gave, and nothing more.
    is_spoilt: bool
    is_steady: bool  # It would overlap the next step.


class Overlap:
    """Its hooks run on autograd's thread, while the loop's thread waits in `backward`."""

    def __init__(
        self, flat: FlatGradients, buckets: Buckets, group: Callable[[], ferrule.Communicator]
    ) -> None:
        self._flat, self._buckets, self._group = flat, buckets, group
        self._hooks: dict[int, tuple[RemovableHandle, RemovableHandle]] = {}
        self._usual: list[int] = []  # How often each parameter got a gradient in the last step.
        self._steady_steps, self._patience, self._has_given_up = 0, 1, False
        self.begin_step(order=None)

    def begin_step(self, order: list[int] | None) -> None:
        """With an `order` of the buckets, all members overlap this step, and owe those calls."""
        self.is_on, self._unsent = order is not None, list(order or ())
        self._counts = [0] * len(self._flat.parameters)
        self._finished_at, self._clock = list(self._counts), itertools.count(1)
        self._passes: set[int] = set()  # Those that are running, or have raised.
        self._streams: set[torch.cuda.Stream] = set()
        self._taken: set[int] = set()  # The parameters that a call has a part of.
        self._in_flight: list[ferrule.Pending] = []
        self._version = 0
        self._mark: Mark | None = None
        self.reports: list[ferrule.Report] = []
        self.has_failed = self._is_fresh = self._is_outrun = self._is_edited = False

    def watch(self, is_wanted: bool) -> None:
        for number, parameter in enumerate(self._flat.parameters):
            if not is_wanted:
                for hook in self._hooks.pop(number, ()):
                    hook.remove()
            elif number not in self._hooks and parameter.requires_grad:
                after = functools.partial(self._after, number)
                self._hooks[number] = (
                    parameter.register_hook(functools.partial(self._before, number)),
                    parameter.register_post_accumulate_grad_hook(after),
                )

    def _give_up(self, reason: str) -> None:
        if not self._has_given_up:
            _log.info("gradients are sent after the backward pass, since the loop %s", reason)
        self._has_given_up = True

    def _is_capturing(self) -> bool:
        """No hook runs when a CUDA graph is replayed, so none may leave a trace in it."""
        return self._flat.buffer.is_cuda and torch.cuda.is_current_stream_capturing()

    def _before(self, number: int, _: Tensor) -> None:
        """Autograd is about to add to that parameter's gradient."""
        if self._is_capturing():
            return
        if (task := torch._C._current_graph_task_id()) not in self._passes:
            self._begin_pass(task)
        self._look_for_writes()
        if number in self._taken:
            self._is_outrun = True
            self._flush()
        self._is_fresh = self._flat.parameters[number].grad is None

    def _after(self, number: int, parameter: Tensor) -> None:
        if self._is_capturing():
            return
        self._counts[number] += 1
        self._finished_at[number] = next(self._clock)
        if parameter.is_cuda:
            self._streams.add(torch.cuda.current_stream(parameter.device))
        if parameter.grad is not None and parameter.grad.requires_grad:
            self._give_up("keeps the graph of its gradients")
        elif self._is_fresh:
            with torch.no_grad():
                self._flat.adopt(number)
        while self._unsent and self._is_ready(self._unsent[0]) and not self._has_given_up:
            self._send_next()
        self._version = self._flat.buffer._version

    def _begin_pass(self, task: int) -> None:
        """A checkpoint that is reentrant runs a pass of its own inside the loop's."""
        if not self._passes:
            self.watch(is_wanted=True)  # A parameter may have thawed.
            self._look_for_edits()
            self._look_for_holders()
        self._passes.add(task)
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(functools.partial(self._end_pass, task))

    def _end_pass(self, task: int) -> None:
        """No call is in flight when the loop gets the gradients back."""
        self._passes.discard(task)
        self._look_for_writes()
        if not self._passes:
            self._land()
            self._set_mark()

    def _is_ready(self, bucket: int) -> bool:
        members = self._buckets.members[bucket]
        return all(self._counts[each] >= self._usual[each] for each in members)

    def _send_next(self) -> None:
        bucket, group = self._unsent.pop(0), self._group()
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        with torch.no_grad(), own_calls():
            for number in set(self._buckets.members[bucket]) - self._taken:
                self._flat.read_one(number)
                self._taken.add(number)
            self._in_flight.append(self._buckets.start(group, bucket))
            if not self._unsent:  # The peers may have used different parameters.
                flags = self._flat.read_flags()
                self._in_flight.append(group.start.all_reduce(flags, "max", on_peer_loss="retry"))

    def _land(self) -> None:
        """A failure shows in `step`, which can deal with it."""
        calls, self._in_flight = self._in_flight, []
        try:
            self.reports += wait_for_all(calls)
        except ferrule.Error:
            self.has_failed = True
        if calls and not self._unsent and not self.has_failed:
            with torch.no_grad():
                self._flat.write()
        self._version = self._flat.buffer._version

    def _flush(self) -> None:
        """Makes the calls that this peer owes, whatever its gradients are by now."""
        while self._unsent:
            self._send_next()
        self._land()

    def before_loop_call(self) -> None:
        """The members must make their calls in one order, whichever of them has guessed wrong."""
        if any(self._counts):
            self._give_up("makes calls before `step`")
            self._look_for_edits()
            self._flush()
            self._set_mark()

    def _set_mark(self) -> None:
        """The step that would start the overlap is worth a look at every value."""
        decides = self._counts == self._usual and self._steady_steps + 1 == self._patience
        self._mark = None if self._has_given_up and not self.is_on else self._flat.mark(decides)

    def _look_for_writes(self) -> None:
        """By other hooks, since those of this class last ran."""
        self._is_edited |= any(self._counts) and self._version != self._flat.buffer._version

    def _look_for_edits(self) -> None:
        """By the loop, since the last backward pass."""
        self._look_for_writes()
        if any(self._counts) and self._mark is not None:
            self._is_edited |= not self._flat.still_has(self._mark)

    def _look_for_holders(self) -> None:
        if self._flat.is_home and self._flat.is_held():
            self._give_up("keeps references to earlier gradients")
            if self._taken:
                self._is_outrun = True
                self._flush()
            self._flat.leave_for_good()
            self._version = self._flat.buffer._version

    def end_step(self) -> Outcome:
        self._look_for_edits()
        is_spoilt = bool(self._taken and (self._is_edited or self._passes))
        if self._is_edited:
            self._give_up("changes its gradients")
        if not any(self._counts):
            self._look_for_holders()
        self._flush()
        self._patience *= 2 if self._is_outrun else 1
        is_usual = any(self._counts) and self._counts == self._usual and not self._passes
        self._steady_steps, self._usual = (self._steady_steps + 1) * is_usual, self._counts
        is_steady = self._steady_steps >= self._patience and not self._has_given_up
        return Outcome(self.is_on and not self._is_outrun, is_spoilt, is_steady)

    def order(self) -> list[int]:
        """The buckets, as the step that has ended finished them."""
        ends = [max(self._finished_at[each] for each in of) for of in self._buckets.members]
        return sorted(range(len(ends)), key=ends.__getitem__)
