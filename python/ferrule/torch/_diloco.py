"""DiLoCo: peers train alone for a round, then step together along the mean of their changes."""

import logging
import time
from typing import Any, Unpack

import torch
import torch.distributed as dist

import ferrule
from ferrule.torch._elastic import Elastic, check_count
from ferrule.torch._gradients import Gradients
from ferrule.torch._lifecycle import Phase
from ferrule.torch._outer import Outer
from ferrule.torch._quantization import quantization_for
from ferrule.torch._sync import Sync, wait_for_all
from ferrule.torch._training_state import TrainingState

_log = logging.getLogger("ferrule")


class DiLoCo(Elastic):
    """Every `inner_steps` calls of `step` end a round, with an outer step of Nesterov SGD.

    With `overlap`, a round's changes cross the network during the next round, which each peer
    starts from the outer step that its own change would cause. `quantize` names a codec for the
    changes, which `between_sites` limits to their way from one site to another. Peers come in
    between rounds. The outer state takes 16 bytes of host memory for each trained value. `scaler`
    is a `GradScaler`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        master: str | None = None,
        *,
        inner_steps: int = 100,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        overlap: bool = False,
        quantize: str | None = None,
        between_sites: bool = False,
        scheduler: Any = None,
        scaler: Any = None,
        site_group: dist.ProcessGroup | None = None,
        resume: dict[str, Any] | None = None,
        may_found: bool | None = None,
        **options: Unpack[ferrule.JoinOptions],
    ) -> None:
        check_count("inner_steps", inner_steps)
        outer_lr, outer_momentum, overlap = float(outer_lr), float(outer_momentum), bool(overlap)
        self._inner_steps, self._overlap = inner_steps, overlap
        self._quantization = quantization_for(quantize, between_sites)
        quantize = self._quantization.get("quantize", "none")
        method = f"DiLoCo({inner_steps=}, {outer_lr=}, {outer_momentum=}, {overlap=}, {quantize=})"
        method += ", quantised between sites" if between_sites else ""
        training = TrainingState(model, optimizer, scheduler, scaler, method)
        self._outer = Outer(training.trained, outer_lr, outer_momentum, quantize != "none")
        training.outer = self._outer
        self._moved = self._outer.moved()  # By any peer, once the calls of `_begin` have ended.
        self._in_flight: list[ferrule.Pending] = []
        super().__init__(training, master, site_group, resume, may_found, options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for call in self._in_flight:
            call.ready(float("inf"))  # It reads the change.
        before = self._training.progress
        super().load_state_dict(state_dict)
        if self._training.progress != before:
            self._in_flight = []

    def _sync(self) -> Sync:
        sync = super()._sync()
        if sync.roles.behind or sync.roles.is_founding:
            self._in_flight = []  # Not every member is in those calls.
        return sync

    def _after_entry(self) -> None:
        """Founders that began with other outer weights than the run's have not trained on them."""
        if self._is_between_rounds() and not self._has_stepped:
            self._outer.begin_round(is_pending=False)

    def _is_between_rounds(self) -> bool:
        return self.steps % self._inner_steps == 0 and not self._outer.is_pending

    def _before_first_step(self, gradients: Gradients) -> None:
        if not self._is_between_rounds() or self._outer.is_at_start():
            return
        if self._training.lifecycle.phase == Phase.ADMITTED:
            self._outer.begin_round(is_pending=False)
            gradients.are_stale = True
        else:
            self._outer.take_from_model()

    def _update(self, gradients: Gradients) -> None:
        inner = self._training.inner.optimizer
        if not gradients.are_applied:
            gradients.are_applied = True
            if gradients.closure is not None:
                inner.step(gradients.evaluate)
            elif not gradients.are_stale and not gradients.have_overflowed:
                inner.step()
        if (self.steps + 1) % self._inner_steps == 0:
            self._end_round()

    def _end_round(self) -> None:
        """Wherever an eviction cuts this short, it can be run again from its start."""
        outer = self._outer
        self._sync()
        if self._overlap or outer.is_pending:
            self._contributors = self._commit(self._begin if outer.is_pending else lambda _: [])
            self._measure_change()
            if outer.is_pending:
                outer.step(len(self._contributors), self._moved)
            outer.begin_round(is_pending=True)
            # A newcomer starts from the outer weights, so none may be owed when it comes in.
            if self._overlap and not self._someone_waits:
                self._in_flight = self._begin(self.communicator)
                return
        else:
            self._measure_change()
        self._contributors = self._commit(self._begin)
        outer.step(len(self._contributors), self._moved)
        outer.begin_round(is_pending=False)

    def _measure_change(self) -> None:
        self._outer.measure_change()
        if not self._is_finite(self._outer.change):
            raise ferrule.Error("this peer's weights are not finite, so it leaves the run")

    def _begin(self, group: ferrule.Communicator) -> list[ferrule.Pending]:
        begun, self._in_flight = self._in_flight, []
        outer, reduce = self._outer, group.start.all_reduce
        options: ferrule.CallOptions = {**self._quantization, "on_peer_loss": "retry"}
        return begun or [
            reduce(outer.moved(), "max", out=self._moved, on_peer_loss="retry"),
            reduce(outer.change, out=outer.sum, **options),
        ]

    def _finish(self, timeout_s: float) -> None:
        """Ends on the outer weights, so the steps of an unfinished round are dropped."""
        deadline = time.monotonic() + timeout_s

        def land(group: ferrule.Communicator) -> tuple[ferrule.Peer, ...]:
            if not all(call.ready(deadline - time.monotonic()) for call in calls):
                _log.warning("leaving without the last outer step, which has not arrived in time")
                group.abort()
                return ()
            return wait_for_all(calls)[-1].contributors

        calls, self._in_flight = self._in_flight, []
        is_owed = self._outer.is_pending and not calls  # A resume has not sent it yet.
        if dropped := self.steps % self._inner_steps + is_owed * self._inner_steps:
            _log.warning("closing drops this peer's last %d steps, which no mean includes", dropped)
        try:
            if calls and (contributors := self._membership.conclude(land)):
                self._contributors = contributors
                self._outer.step(len(contributors), self._moved)
        finally:
            self._outer.begin_round(is_pending=False)
