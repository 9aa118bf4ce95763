"""The gradients of one call of `step`: where they come from, and whether they can be used."""

from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from ferrule.torch._training_state import TrainingState


class Gradients:
    def __init__(
        self, closure: Callable[[], Any] | None, have_overflowed: bool, weight: float | None
    ) -> None:
        self.closure, self.have_overflowed, self.weight = closure, have_overflowed, weight
        self.are_stale = False  # They belong to weights that a sync has replaced.
        self.are_applied = False  # To this peer's own weights, by DiLoCo.
        self.are_counted = False  # In the work of its round.
        self.losses: list[Any] = []
        self._repeats = False

    def evaluate(self) -> Any:
        """Runs the closure."""
        assert self.closure is not None
        if self._repeats:
            self._repeats = False
        else:
            with torch.enable_grad():
                self.losses.append(self.closure())
            self.are_stale = False
        return self.losses[-1]

    def start_over(self, is_behind: bool) -> None:
        """A closure may add to gradients or count batches, so what it has done is not redone."""
        if is_behind:
            self.are_stale, self.are_counted = True, False
        self._repeats = bool(self.losses)


def unscale(wrapper: torch.optim.Optimizer, training: TrainingState) -> bool:
    """Takes a `GradScaler`'s factor out, unless the loop has. Returns whether any overflowed."""
    # `GradScaler.step` leaves these two on an optimiser that says that it handles them.
    if (found := vars(wrapper).get("found_inf")) is not None:
        if (scale := vars(wrapper)["grad_scale"]) is not None:
            inverse = scale.double().reciprocal().float().item()
            for parameter in training.trained.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(inverse)
        return bool(found)
    if (scaler := training.scaler) is None:
        return False
    records = scaler._per_optimizer_states
    owner = wrapper if id(wrapper) in records else training.inner.optimizer
    if records[id(owner)]["stage"] is OptState.READY:
        scaler.unscale_(owner)
    have_overflowed = any(records[id(owner)]["found_inf_per_device"].values())
    scaler.update()
    return have_overflowed
