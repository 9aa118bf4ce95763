"""All that one peer holds of a run, sorted by whether the members keep it identical."""

import secrets
from typing import Any

import torch
from torch import Tensor

import ferrule
from ferrule.torch._deal import Deal
from ferrule.torch._inner import Inner
from ferrule.torch._lifecycle import Lifecycle
from ferrule.torch._model_state import ModelState
from ferrule.torch._outer import Outer
from ferrule.torch._parcel import Slot, on_host
from ferrule.torch._schedules import Schedules
from ferrule.torch._tensors import local


class TrainingState:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        scaler: Any,
        method: str,
    ) -> None:
        """Peers can train together only if their `method` is the same."""
        self.model = ModelState(model)
        parameters = self.model.parameters
        self.inner = Inner(optimizer, {each: name for name, each in parameters.items()})
        self.inner.state()  # This refuses an optimiser whose state cannot be read.
        # In the order of their names, which is the same on every peer.
        self.trained = {name: parameters[name] for name in sorted(self.inner.names)}
        self.schedules = Schedules(self.inner, scheduler)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.outer: Outer | None = None  # With one, the inner optimiser is each peer's own.
        self.takes_inner_state = True  # With the rest of another peer's own state.
        self.deal = Deal()
        self.steps = 0
        self.lifecycle = Lifecycle()
        self.change_history()
        self.method = f"{method}, with {type(optimizer).__name__} and " + (
            "no scheduler" if scheduler is None else type(scheduler).__name__
        )

    def change_history(self) -> None:
        """`history` is the same on all members, and is drawn anew when they load a state. An inner
        optimiser's state that a joiner has fetched before that is of no use afterwards."""
        self.history = secrets.randbits(62) + 1

    @property
    def device(self) -> torch.device:
        return next(iter(self.trained.values())).device

    @property
    def progress(self) -> int:
        """Twice the steps, and one more unless an outer step is still to be applied."""
        return 2 * self.steps + (self.outer is None or not self.outer.is_pending)

    def outline(self) -> dict[str, str]:
        """What all peers of a run have in common, by subject."""
        groups = self.inner.group_of
        parameters = {
            f'"{name}"': f'"{name}" as {tuple(local(each).shape)} x {each.dtype}'
            + (f", optimised in group {groups[name]}" if name in groups else "")
            for name, each in self.model.parameters.items()
        }
        count = len(self.inner.optimizer.param_groups)
        return {"method": self.method, **parameters, "groups": f"{count} groups of parameters"}

    def check_outline(self, of_run: dict[str, str]) -> None:
        own = self.outline()
        for subject in own | of_run:
            ours, theirs = (each.get(subject, f"no {subject}") for each in (own, of_run))
            if ours != theirs:
                raise ferrule.InvalidArgument(f"this peer has {ours}, and the run has {theirs}")

    def shared_weights(self) -> dict[str, Tensor]:
        if self.outer is None:
            return dict(sorted(self.model.parameters.items()))
        return self.frozen() | self.outer.shared()

    def frozen(self) -> dict[str, Tensor]:
        """The shared weights that no step changes."""

        def can_move(each: Tensor) -> bool:
            if self.outer is None:
                return each.requires_grad
            return each.is_floating_point() or each.is_complex()

        return {
            name: each
            for name, each in sorted(self.model.parameters.items())
            if name not in self.trained or not can_move(each)
        }

    def shared_state(self) -> dict[str, Any]:
        return {"optimiser": self.inner.state()} if self.outer is None else {}

    def load_shared_state(self, state: dict[str, Any]) -> None:
        if self.outer is None:
            self.inner.load_state(state["optimiser"])

    def own_state(self, with_inner: bool = True) -> dict[str, Any]:
        """What may differ between members. A newcomer starts from one member's."""
        state = {"model": self.model.rest(), "scaler": self.scaler and self.scaler.state_dict()}
        if self.outer is not None:
            own_round = self.outer.round_state() if self.outer.needs.common_rounds else {}
            state |= {"optimiser": self.inner.state()} if with_inner else {}
            state |= {"round": own_round}
        return state

    def load_own_state(self, state: dict[str, Any]) -> None:
        self.model.load_rest(state["model"])
        if self.scaler is not None and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.outer is not None:
            if "optimiser" in state and self.takes_inner_state:
                self.inner.load_state(state["optimiser"])
            self.outer.load_round_state(state["round"])
            if self.outer.residual is not None:
                self.outer.residual.zero_()

    def allocate(self, slot: Slot) -> Tensor:
        """For a tensor of another peer's state that this peer has no match for."""
        device = self.device
        match slot.path:
            case ("optimiser", "parameters", _, "step") | ("round", _):
                return on_host(slot)
            case ("optimiser", "parameters", str(name), *_):
                parameter = self.trained[name]
                if slot.shape == parameter.shape:
                    return torch.zeros_like(parameter, dtype=slot.dtype)
                device = parameter.device
        return torch.zeros(slot.local_shape, dtype=slot.dtype, device=device)
