"""Averages the gradients in buckets, and starts each while the backward pass works on the next.

The wrapper cannot see which backward pass is the last of a step, or whether the loop will change
the gradients afterwards. So it watches the steps, and overlaps only while they repeat themselves
and the loop leaves the gradients alone.

A wrong guess is mended by averaging again. Every member then has had exactly one mean of what it
held at some point of the step, and the mean of that mean plus later gradients is the mean of all.
"""

import functools
import itertools
import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

import ferrule
from ferrule.torch._flat_gradients import FlatGradients, Mark
from ferrule.torch._loop_communicator import own_calls
from ferrule.torch._sync import wait_for_all

_log = logging.getLogger("ferrule")

_LEAST_BUCKET_BYTES = 1 << 20
_MOST_BUCKETS = 16


class Buckets:
    """Equal parts of the flat gradients. They are the same with and without overlap, and so are
    the bits of the mean."""

    def __init__(self, flat: FlatGradients, encoding: ferrule.CallOptions) -> None:
        self._flat = flat
        self._options: ferrule.CallOptions = {**encoding, "on_peer_loss": "resume"}
        size = flat.values.numel()
        count = min(max(flat.values.nbytes // _LEAST_BUCKET_BYTES, 1), _MOST_BUCKETS)
        self.bounds = list(itertools.pairwise(size * each // count for each in range(count + 1)))
        # The numbers of the parameters that each has a part of.
        self.members = [flat.parameters_within(*each) for each in self.bounds]

    def start(self, group: ferrule.Communicator, bucket: int) -> ferrule.Pending:
        start, stop = self.bounds[bucket]
        return group.start.all_reduce(self._flat.values[start:stop], "avg", **self._options)


class Overlap:
    """Its hooks run on autograd's thread, while the loop's thread waits in `backward`."""

    def __init__(
        self, flat: FlatGradients, buckets: Buckets, group: Callable[[], ferrule.Communicator]
    ) -> None:
        self._flat, self._buckets, self._group = flat, buckets, group
        self._hooks: dict[int, tuple[RemovableHandle, RemovableHandle]] = {}
        self._usual: list[int] = []  # How often each parameter got a gradient in the last step.
        self._steady_steps, self._patience, self._has_seen_edits = 0, 1, False
        self.begin_step(order=None)

    def begin_step(self, order: list[int] | None) -> None:
        """With an `order` of the buckets, all members overlap this step, and owe those calls."""
        self.is_on, self._unsent = order is not None, list(order or ())
        self._counts = [0] * len(self._flat.parameters)
        self._finished_at = list(self._counts)
        self._clock = itertools.count(1)
        self._passes: set[int] = set()
        self._taken: set[int] = set()  # The parameters that a call has a part of.
        self._in_flight: list[ferrule.Pending] = []
        self._version = 0
        self._mark: Mark | None = None
        self.reports: list[ferrule.Report] = []
        self.has_failed = self._is_outrun = self._is_edited = False

    def watch(self, is_wanted: bool) -> None:
        """A parameter that was frozen may have thawed."""
        for number, parameter in enumerate(self._flat.parameters):
            if not is_wanted:
                for hook in self._hooks.pop(number, ()):
                    hook.remove()
            elif number not in self._hooks and parameter.requires_grad:
                self._hooks[number] = (
                    parameter.register_hook(functools.partial(self._before, number)),
                    parameter.register_post_accumulate_grad_hook(
                        functools.partial(self._after, number)
                    ),
                )

    def _before(self, number: int, _: Tensor) -> None:
        """Autograd is about to add to that parameter's gradient."""
        if (task := torch._C._current_graph_task_id()) not in self._passes:
            if not self._passes:
                self._look_for_edits()
            self._passes.add(task)
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(self._end_pass, task))
        self._look_for_writes()
        if number in self._taken:
            self._is_outrun = True
            self.flush()

    def _after(self, number: int, _: Tensor) -> None:
        self._counts[number] += 1
        self._finished_at[number] = next(self._clock)
        with torch.no_grad():
            self._flat.adopt(number)
            while self._unsent and self._is_ready(self._unsent[0]):
                self._send_next()
        self._version = self._flat.buffer._version

    def _end_pass(self, task: int) -> None:
        """No call is in flight when the loop gets the gradients back."""
        self._passes.discard(task)
        self._look_for_writes()
        self._land()
        self._mark = self._flat.mark()

    def _is_ready(self, bucket: int) -> bool:
        return all(
            self._counts[each] >= self._usual[each] for each in self._buckets.members[bucket]
        )

    def _send_next(self) -> None:
        bucket, group = self._unsent.pop(0), self._group()
        for number in set(self._buckets.members[bucket]) - self._taken:
            self._flat.read_one(number)
            self._taken.add(number)
        with own_calls():
            self._in_flight.append(self._buckets.start(group, bucket))
            if not self._unsent:  # The peers may have used other parameters.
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

    def flush(self) -> None:
        """Makes the calls that this peer owes, whatever its gradients are by now."""
        with torch.no_grad():
            while self._unsent:
                self._send_next()
        self._land()

    def before_loop_call(self) -> None:
        """The members must make their calls in one order, whichever of them has guessed wrong."""
        if self._unsent and any(self._counts):
            self._look_for_edits()
            self.flush()
            self._mark = self._flat.mark()

    def _look_for_writes(self) -> None:
        """By other hooks, since those of this class last ran."""
        self._is_edited |= any(self._counts) and self._version != self._flat.buffer._version

    def _look_for_edits(self) -> None:
        """By the loop, since the last backward pass."""
        self._look_for_writes()
        if any(self._counts) and self._mark is not None:
            self._is_edited |= not self._flat.still_has(self._mark)

    def end_step(self) -> tuple[bool, bool]:
        """Returns whether this peer's gradients are still the mean that the buckets gave, and
        whether it would overlap the next step."""
        self._look_for_edits()
        is_spoilt = self._taken and (self._is_outrun or self._is_edited or self._passes)
        if self._taken and self._is_edited:
            _log.warning("the loop has changed gradients that were averaged already; overlap ends")
        self.flush()
        self._has_seen_edits |= self._is_edited
        self._patience *= 2 if self._is_outrun else 1
        is_usual = any(self._counts) and self._counts == self._usual and not self._passes
        self._steady_steps, self._usual = (self._steady_steps + 1) * is_usual, self._counts
        has_mean = self.is_on and not is_spoilt
        return has_mean, self._steady_steps >= self._patience and not self._has_seen_edits

    def order(self) -> list[int]:
        """The buckets, as the step that has ended finished them."""
        ends = [max(self._finished_at[each] for each in of) for of in self._buckets.members]
        return sorted(range(len(ends)), key=ends.__getitem__)
