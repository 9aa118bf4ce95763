"""DiLoCo's outer optimiser, whose state is in host memory."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.torch._layout import Fragment, Layout, is_nonzero, pieces
from ferrule.torch._tensors import reals


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a method keeps beside the outer weights."""

    fragments: int = 1
    momentum: bool = True
    residual: bool = False
    float32_change: bool = False  # The codecs take no wider type.
    pending_change: bool = False
    # A peer that is behind takes over another's round. Otherwise it starts from the outer weights.
    common_rounds: bool = True


class Arrival(NamedTuple):
    """The mean of the peers' changes to a fragment."""

    fragment: Fragment
    values: Tensor
    moved: list[bool]  # For each parameter with rows in it, whether any peer has changed those.


class Outer:
    """Nesterov SGD on flat tensors, in which the parameters lie in the order of their names.

    While a change `is_pending`, the mean that it is part of has not been applied, and the round
    that is under way began from this peer's guess of that outer step.
    """

    def __init__(
        self, parameters: dict[str, Tensor], lr: float, momentum: float, needs: Needs
    ) -> None:
        self._lr, self._decay, self.needs = lr, momentum, needs
        self.layout = Layout(parameters)
        self.fragments = self.layout.cut(needs.fragments)
        is_wide = any(reals(each).dtype == torch.float64 for each in parameters.values())
        dtype, size = torch.float64 if is_wide else torch.float32, self.layout.whole.size
        self.weights = _zeros(size, dtype)
        self.momentum = _zeros(size, dtype) if needs.momentum else _zeros(1, dtype).expand(size)
        largest = max(each.size for each in self.fragments)
        self.change = _zeros(largest, torch.float32 if needs.float32_change else dtype)
        self.residual = _zeros(size, torch.float32) if needs.residual else None

        self.work = [0.0] * needs.fragments  # The weights of the steps since each was measured.
        self.residual_work = [0.0] * needs.fragments  # That by which each was last multiplied.
        self.own_steps = 0  # Those of the round under way, where a round has no fixed number.
        self.is_pending, self.pending_work = False, 1.0
        self.arrival: Arrival | None = None  # It waits for the step at which it is due.
        self.take_from_model()

    def twin(self) -> "Outer":
        """A copy on which to take outer steps, with no change and no residual."""
        twin = copy.copy(self)
        twin.weights, twin.change = self.weights.clone(), torch.zeros_like(self.change)
        twin.momentum = self.momentum.clone() if self.needs.momentum else self.momentum
        twin.residual, twin.own_steps = None, 0
        return twin

    def shared(self) -> dict[str, Tensor]:
        momentum = {"outer momentum": self.momentum} if self.needs.momentum else {}
        return {"outer weights": self.weights} | momentum

    def _rows(self, fragment: Fragment, values: Tensor) -> Iterator[tuple[Tensor, ...]]:
        state = fragment.of(self.weights), fragment.of(self.momentum)
        return self.layout.rows(fragment, *state, values)

    def _stepped(self, weights: Tensor, momentum: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        # One rounding for each operation, and no fused ones, so any processor gives the same bits.
        momentum = (momentum * self._decay).add_(mean)
        return weights - (momentum * self._decay).add_(mean).mul_(self._lr), momentum

    def _starts(self, *fragments: Fragment) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each piece of the weights that can move, where its round began, and its change."""
        for fragment in fragments or self.fragments:
            for parts in self._rows(fragment, self.change):
                if not parts[0].is_floating_point():
                    continue
                guesses = self.is_pending and is_nonzero(parts[-1])
                for shard, weights, momentum, change in pieces(*parts):
                    start = self._stepped(weights, momentum, change)[0] if guesses else weights
                    yield shard, start.to(shard.dtype), change

    def measure_change(self, fragment: Fragment) -> Tensor:
        dtype = self.weights.dtype
        # The fragments share the buffer, and whole numbers must find their part of it empty.
        for shard, change in self.layout.rows(fragment, self.change):
            if not shard.is_floating_point():
                change.zero_()
        for shard, start, change in self._starts(fragment):
            torch.sub(start.to(dtype), shard.to("cpu", dtype), out=change)
        return self.change[: fragment.size]

    def moved(self, fragment: Fragment) -> list[bool]:
        """By this peer, in the change that it has measured."""
        return [is_nonzero(change) for _, change in self.layout.rows(fragment, self.change)]

    def carry_residual(self, number: int, work: float, decay: float) -> None:
        """A residual is in the unit of the weighted sum. So it shrinks with this peer's work, or a
        short round would blow it up. It never grows, since a codec's holds others' errors too."""
        if self.residual is not None and work > 0:
            factor = decay * min(work / (self.residual_work[number] or work), 1)
            self.residual_work[number] = work
            if factor != 1:
                self.fragments[number].of(self.residual).mul_(factor)

    def step(self, arrival: Arrival) -> None:
        """Leaves alone what no peer has moved, whatever a codec or the momentum would add."""
        rows = self._rows(arrival.fragment, arrival.values)
        for _, *parts in itertools.compress(rows, arrival.moved):
            for weights, momentum, mean in pieces(*parts):
                new_weights, new_momentum = self._stepped(weights, momentum, mean)
                weights.copy_(new_weights)
                if self.needs.momentum:
                    momentum.copy_(new_momentum)

    def begin_round(self, is_pending: bool = False) -> None:
        self.is_pending = is_pending
        self.work, self.own_steps = [0.0] * len(self.work), 0
        for shard, start, _ in self._starts():
            shard.copy_(start)

    def pull_model(self, fragment: Fragment, share: float) -> None:
        """Moves the model that share of its way to the outer weights."""
        dtype = self.weights.dtype
        for shard, start, _ in self._starts(fragment):
            shard.copy_(torch.lerp(shard.to(dtype), start.to(shard.device, dtype), share))

    def is_at_start(self) -> bool:
        return all(torch.equal(shard.cpu(), start) for shard, start, _ in self._starts())

    def take_from_model(self) -> None:
        for shard, weights in self.layout.rows(self.layout.whole, self.weights):
            weights.copy_(shard)

    def round_state(self) -> dict[str, Any]:
        """This peer's own part of the round under way. Between plain rounds it has no tensor."""
        state: dict[str, Any] = {"work": list(self.work), "own_steps": self.own_steps}
        if self.is_pending:
            state |= {"pending_change": self.change, "pending_work": self.pending_work}
        if not self.is_at_start():
            state["inner_weights"] = torch.empty_like(self.weights)
            for shard, part in self.layout.rows(self.layout.whole, state["inner_weights"]):
                part.copy_(shard)
        return state

    def by_fragment(self, saved: list[float]) -> list[float]:
        """The state may be of a method with other fragments."""
        count = len(self.fragments)
        return list(saved) if len(saved) == count else [max(saved)] * count

    def load_round_state(self, state: dict[str, Any]) -> None:
        if "pending_change" in state:
            self.change.copy_(state["pending_change"])
        self.begin_round(is_pending="pending_change" in state)
        if "inner_weights" in state:
            for shard, part in self.layout.rows(self.layout.whole, state["inner_weights"]):
                if shard.is_floating_point():
                    shard.copy_(part)
        self.work = self.by_fragment(state.get("work", self.work))
        self.own_steps, self.pending_work = state.get("own_steps", 0), state.get("pending_work", 1)
        self.arrival = None


def _zeros(size: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(size, dtype=dtype, device="cpu")
