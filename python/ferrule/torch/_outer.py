"""DiLoCo's outer optimiser, whose state is in host memory."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import ferrule
from ferrule.torch._tensors import local, reals

KEYS = {"outer_weights", "outer_momentum", "pending_change", "inner_weights"}
_PIECE = 2**18  # Values. Temporary tensors of this size stay in the cache, and need no new pages.


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts tensors of one shape alike."""
    tensors = tuple(torch.atleast_1d(each) for each in tensors)
    rows = max(_PIECE * len(tensors[0]) // max(tensors[0].numel(), 1), 1)
    return zip(*(each.split(rows) for each in tensors), strict=True)


def _is_nonzero(tensor: Tensor) -> bool:
    return any(piece.any() for (piece,) in _pieces(tensor))


class Outer:
    """Nesterov SGD on flat tensors, in which the parameters lie in the order of their names.

    While a change `is_pending`, the mean that it is part of has not been applied, and the round
    that is under way began from this peer's guess of that outer step.
    """

    def __init__(
        self, parameters: dict[str, Tensor], lr: float, momentum: float, is_quantized: bool
    ) -> None:
        self._parameters, self._lr, self._decay = parameters, lr, momentum
        self._sizes = {name: reals(each).numel() for name, each in parameters.items()}
        is_wide = any(reals(each).dtype == torch.float64 for each in parameters.values())
        dtype = torch.float64 if is_wide else torch.float32
        self.weights, self.momentum = (self._zeros(dtype) for _ in range(2))
        self.change, self.sum = (
            self._zeros(torch.float32 if is_quantized else dtype) for _ in range(2)
        )
        self.is_pending = False
        self.take_from_model()

    def _zeros(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros(sum(self._sizes.values()), dtype=dtype, device="cpu")

    def _each(self, *flats: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yields each parameter, followed by its part of each flat tensor."""
        splits = (flat.split(list(self._sizes.values())) for flat in flats)
        for parameter, *parts in zip(self._parameters.values(), *splits, strict=True):
            shard = reals(parameter)
            yield shard, *(part.view(shard.shape) for part in parts)

    def _stepped(self, weights: Tensor, momentum: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        # One rounding for each operation, and no fused ones, so any processor gives the same bits.
        momentum = (momentum * self._decay).add_(mean)
        return weights - (momentum * self._decay).add_(mean).mul_(self._lr), momentum

    def _starts(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each piece of the weights that can move, where its round began, and its change."""
        for parts in self._each(self.weights, self.momentum, self.change):
            if not parts[0].is_floating_point():
                continue
            guesses = self.is_pending and _is_nonzero(parts[-1])
            for shard, weights, momentum, change in _pieces(*parts):
                start = self._stepped(weights, momentum, change)[0] if guesses else weights
                yield shard, start.to(shard.dtype), change

    def measure_change(self) -> None:
        dtype = self.weights.dtype
        for shard, start, change in self._starts():
            torch.sub(start.to(dtype), shard.to("cpu", dtype), out=change)

    def moved(self) -> Tensor:
        """For each parameter, whether this peer has changed it."""
        flags = [_is_nonzero(change) for _, change in self._each(self.change)]
        return torch.tensor(flags, dtype=torch.uint8, device="cpu")

    def step(self, peers: int, moved: Tensor) -> None:
        """Leaves alone what no peer has moved, whatever a codec or the momentum would add."""
        parameters = self._each(self.weights, self.momentum, self.sum)
        for _, *parts in itertools.compress(parameters, moved.tolist()):
            for weights, momentum, total in _pieces(*parts):
                new_weights, new_momentum = self._stepped(weights, momentum, total.div_(peers))
                weights.copy_(new_weights)
                momentum.copy_(new_momentum)

    def begin_round(self, is_pending: bool) -> None:
        self.is_pending = is_pending
        for shard, start, _ in self._starts():
            shard.copy_(start)

    def is_at_start(self) -> bool:
        return all(torch.equal(shard.cpu(), start) for shard, start, _ in self._starts())

    def take_from_model(self) -> None:
        for shard, weights in self._each(self.weights):
            weights.copy_(shard)

    def round_state(self) -> dict[str, Tensor]:
        """This peer's own part of the round under way. It is empty between plain rounds."""
        state = {"pending_change": self.change} if self.is_pending else {}
        if not self.is_at_start():
            state["inner_weights"] = self._zeros(self.weights.dtype)
            for shard, part in self._each(state["inner_weights"]):
                part.copy_(shard)
        return state

    def load_round_state(self, state: dict[str, Tensor]) -> None:
        if "pending_change" in state:
            self.change.copy_(state["pending_change"])
        self.begin_round(is_pending="pending_change" in state)
        if "inner_weights" in state:
            for shard, part in self._each(state["inner_weights"]):
                if shard.is_floating_point():
                    shard.copy_(part)

    def state_dict(self, order: list[str]) -> dict[str, Tensor]:
        """Copies, in which the parameters lie in that order."""
        flats = {"outer_weights": self.weights, "outer_momentum": self.momentum}
        saved = {}
        for key, flat in (flats | self.round_state()).items():
            parts = dict(zip(self._sizes, flat.split(list(self._sizes.values())), strict=True))
            saved[key] = torch.cat([parts[name] for name in dict.fromkeys(order)])
        return saved

    def read(self, saved: dict[str, Any], order: list[str], version: int) -> dict[str, Tensor]:
        """The tensors of a `state_dict`, checked and in the order used here."""
        # Version 1 holds only the real part of a complex number.
        sizes = {
            name: local(self._parameters[name]).numel() if version == 1 else self._sizes[name]
            for name in order
        }
        flats = {}
        for key in saved.keys() & KEYS:
            if saved[key].shape != (sum(sizes.values()),):
                raise ferrule.InvalidArgument("the saved state is of a model of another size")
            parts = dict(zip(sizes, saved[key].cpu().split(list(sizes.values())), strict=True))
            for name, part in parts.items():
                if sizes[name] != self._sizes[name]:
                    parts[name] = torch.stack([part, torch.zeros_like(part)], 1).flatten()
            flats[key] = torch.cat([parts[name] for name in self._sizes])
        return flats

    def load(self, flats: dict[str, Tensor]) -> None:
        self.weights.copy_(flats["outer_weights"])
        self.momentum.copy_(flats["outer_momentum"])
        self.load_round_state(flats)
