"""The communicator that a training loop may use between steps."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

import ferrule
from ferrule import _native
from ferrule._operations import Operations, Outcome
from ferrule._options import CallOptions, Seconds, choose

_thread = threading.local()


@contextlib.contextmanager
def own_calls() -> Iterator[None]:
    """In here, the calls of this thread are the wrapper's and not the loop's."""
    before, _thread.is_wrappers = getattr(_thread, "is_wrappers", False), True
    try:
        yield
    finally:
        _thread.is_wrappers = before


def _is_the_loops() -> bool:
    return not getattr(_thread, "is_wrappers", False)


class _Finished(ferrule.Pending):
    def __init__(self, report: ferrule.Report) -> None:
        self._report = report

    def ready(self, timeout: Seconds = 0) -> bool:
        return True

    def wait(self) -> ferrule.Report:
        return self._report


class _Gated(Operations[Outcome]):
    """A newcomer starts at the top of its loop, while the members are inside `step`.

    The calls that it makes before its own first `step` therefore have no partners. Those that make
    sense for a single peer end at once, with its own values.
    """

    is_alone = False
    before_loop_call: Callable[[], None] | None = None

    def _finished(self, report: ferrule.Report) -> Any:
        return _Finished(report)

    def _call(
        self, call: str, array: Any, out: Any, options: CallOptions, *more: Any, **named: Any
    ) -> Outcome:
        is_the_loops = _is_the_loops()
        if is_the_loops and self.before_loop_call is not None:
            self.before_loop_call()
        if not (is_the_loops and self.is_alone):
            return super()._call(call, array, out, options, *more, **named)
        if call not in ("all_reduce", "barrier"):
            raise ferrule.InvalidArgument(
                f"{call}: this peer has joined in the middle of a step, and the members have "
                "already made this call; make it after `step()`"
            )
        scale: Any = options.get("scale")
        if (factor := options.get("factor")) is not None:
            scale = torch.as_tensor(factor).item()
        if out is not array or scale is not None:
            values = torch.as_tensor(array).detach().flatten()
            values = values if scale is None else values * scale
            torch.as_tensor(out).detach().view(-1).copy_(values)
        own = self._member.members()[self._member.rank()]
        report = ferrule.Report((own,), 0, 1, 0, 0, 0, 0)
        policy = choose("on_peer_loss", options.get("on_peer_loss") or "fail")
        if call == "all_reduce" and policy == choose("on_peer_loss", "resume"):
            report.ranges = (ferrule.ReducedRange(0, torch.as_tensor(out).numel(), (own,)),)
        outcome: Outcome = self._finished(report)
        return outcome


class LoopCommunicator(_Gated[ferrule.Report], ferrule.Communicator):
    start: _Gated[ferrule.Pending]
    _before_other_call: Callable[[], None] | None = None
    # They are still in their constructors, and leave before any call of the loop's. So the loop
    # must not count on them. They have the last ranks.
    guests: frozenset[ferrule.Peer] = frozenset()

    def __init__(self, member: _native.Member) -> None:
        ferrule.Communicator.__init__(self, member)
        self.start = _Gated(member, self.start._conclude)

    def _finished(self, report: ferrule.Report) -> Any:
        return report

    @property
    def members(self) -> tuple[ferrule.Peer, ...]:
        members = super().members
        if not (self.guests and _is_the_loops()):
            return members
        return tuple(each for each in members if each not in self.guests)

    @property
    def size(self) -> int:
        return len(self.members) if self.guests else super().size

    def tell_of_loop_calls(
        self, before: Callable[[], None], before_other: Callable[[], None]
    ) -> None:
        """`before_other` is for the collectives below, which are no operations on arrays."""
        self.before_loop_call = self.start.before_loop_call = before
        self._before_other_call = before_other

    def _tell_of_other_call(self) -> None:
        if self._before_other_call is not None and _is_the_loops():
            self._before_other_call()

    def sync(self, state: ferrule.SharedState, **options: Any) -> ferrule.SyncReport:
        self._tell_of_other_call()
        return super().sync(state, **options)

    def admit_peers(self) -> int:
        self._tell_of_other_call()
        return super().admit_peers()

    def refuse(self, cause: str) -> None:
        self._tell_of_other_call()
        super().refuse(cause)

    def optimize_ring(self, *given: Any, **named: Any) -> ferrule.RingReport:
        self._tell_of_other_call()
        return super().optimize_ring(*given, **named)

    def split(self, color: int, key: int = 0) -> Self:
        self._tell_of_other_call()
        return super().split(color, key)

    def set_alone(self, is_alone: bool) -> None:
        self.is_alone = self.start.is_alone = is_alone
