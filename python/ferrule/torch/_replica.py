"""A trainer's state, and bringing every member of a group to the best one."""

import enum
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ferrule
from ferrule.torch._staging import as_numbers

# These choose kernels, so each peer keeps its own.
_LOCAL_SETTINGS = ("params", "foreach", "fused", "capturable")


class Standing(enum.IntEnum):
    BROKEN = 0  # A mixture of two states.
    FRESH = 1
    MEMBER = 2


def local(tensor: Tensor) -> Tensor:
    """This shard's part of a `DTensor`, or the tensor itself, outside autograd."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part.detach()


def _loadable(value: Any) -> Any:
    """Without NumPy's scalars, which schedules often produce and `weights_only` refuses."""
    if type(value) is dict:
        return {key: _loadable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_loadable, value))
    return value.item() if isinstance(value, np.generic) else value


class Replica:
    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, scheduler: Any, method: str
    ) -> None:
        """Peers can train together only if their `method` is the same."""
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.steps = 0
        self.standing = Standing.FRESH
        self.newcomers: set[int] = set()  # The ids of those that the last sync brought in.
        self.parameters = dict(model.named_parameters())
        names = {parameter: name for name, parameter in self.parameters.items()}
        self._settings = {
            names.get(parameter, ""): group
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        if "" in self._settings:
            raise ferrule.InvalidArgument("the optimiser has a parameter that the model lacks")
        self.trained = {name: self.parameters[name] for name in self._settings}
        self.method = f"{method}, with {type(optimizer).__name__} and " + (
            "no scheduler" if scheduler is None else type(scheduler).__name__
        )

    def check_unchanged(self) -> None:
        if sum(len(group["params"]) for group in self.optimizer.param_groups) != len(self.trained):
            raise ferrule.InvalidArgument(
                "the optimiser's parameters have changed; close this wrapper, and make a new one"
            )

    def _buffers(self) -> dict[str, Tensor]:
        """Without those that are not saved either, such as caches, which can change their shape."""
        passing = {
            f"{prefix}.{name}".removeprefix(".")
            for prefix, module in self.model.named_modules()
            for name in module._non_persistent_buffers_set
        }
        return {name: each for name, each in self.model.named_buffers() if name not in passing}

    def _outline(self) -> list[str]:
        tensors = itertools.chain(self.parameters.items(), self._buffers().items())
        return [
            self.method,
            *(
                f'"{name}" as {tuple(local(tensor).shape)} x {tensor.dtype}'
                + (", optimised" if name in self.trained else "")
                for name, tensor in tensors
            ),
            f"{len(self.optimizer.param_groups)} groups of parameters",
        ]

    def _describe(self) -> bytes:
        """All but the contents of tensors. An optimiser has none before its first step."""
        tensors: dict[str, dict[str, Any]] = {}
        values: dict[str, dict[str, Any]] = {}
        firsts: dict[Tensor, tuple[str, str]] = {}  # Several parameters may share one.
        for name, parameter in self.trained.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if not isinstance(value, Tensor):
                    values.setdefault(name, {})[key] = value
                    continue
                like_parameter = value.shape == parameter.shape and key != "step"
                shape = None if like_parameter else tuple(local(value).shape)
                tensors.setdefault(name, {})[key] = (
                    value.dtype,
                    shape,
                    firsts.setdefault(value, (name, key)),
                )
        settings = [
            {key: value for key, value in group.items() if key not in _LOCAL_SETTINGS}
            for group in self.optimizer.param_groups
        ]
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        stream = io.BytesIO()
        torch.save(_loadable((self._outline(), tensors, values, settings, scheduler)), stream)
        return stream.getvalue()

    def _allocate(self, name: str, key: str, dtype: torch.dtype, shape: Any) -> Tensor:
        parameter, settings = self.trained[name], self._settings[name]
        if shape is None:
            return torch.zeros_like(parameter, dtype=dtype)
        on_host = key == "step" and not settings.get("fused") and not settings.get("capturable")
        return torch.zeros(shape, dtype=dtype, device="cpu" if on_host else parameter.device)

    def _conform(
        self, description: bytes, is_behind: bool, adopts: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors of the optimiser that the description lists."""
        outline, tensors, values, settings, scheduler = torch.load(
            io.BytesIO(description), map_location="cpu", weights_only=True
        )
        for ours, theirs in zip(self._outline(), outline, strict=False):
            if ours != theirs:
                raise ferrule.InvalidArgument(f"this peer has {ours}, and the run has {theirs}")
        if is_behind:
            self.standing = Standing.BROKEN
            self.optimizer.state.clear()
        if adopts:
            for name, of_parameter in values.items():
                self.optimizer.state[self.trained[name]].update(of_parameter)
            for group, theirs in zip(self.optimizer.param_groups, settings, strict=True):
                group.update(theirs)
            if self.scheduler is not None:
                self.scheduler.load_state_dict(scheduler)
        for name, of_parameter in tensors.items():
            state = self.optimizer.state[self.trained[name]]
            for key, (dtype, shape, (first_name, first_key)) in of_parameter.items():
                if (first_name, first_key) != (name, key):
                    state[key] = self.optimizer.state[self.trained[first_name]][first_key]
                    continue
                if key not in state:
                    state[key] = self._allocate(name, key, dtype, shape)
                yield f"{key} of {name}", state[key]

    def sync(
        self, communicator: ferrule.Communicator, shared: dict[str, Tensor], shares_optimizer: bool
    ) -> tuple[ferrule.Peer, ...]:
        """`shared` must be the same on all members. Buffers may differ; a joiner gets a copy."""
        description = self._describe()
        own = (int(self.standing), self.steps)
        claims = np.empty((communicator.size, 3), np.int64)
        peers = communicator.all_gather(np.array([*own, len(description)]), claims).contributors
        ranking = [(standing, steps) for standing, steps, _ in claims.tolist()]
        best = max(ranking)
        if best[0] == Standing.BROKEN:
            raise ferrule.NoState("the last peer with a whole model was lost; load a checkpoint")
        root = ranking.index(best)
        text = bytearray(description if root == communicator.rank else int(claims[root, 2]))
        communicator.broadcast(text, root)

        adopts = own != best or (shares_optimizer and root != communicator.rank)
        of_optimizer = dict(self._conform(bytes(text), own != best, adopts))
        personal = self._buffers() | ({} if shares_optimizer else of_optimizer)
        tensors = {name: local(each) for name, each in (shared | of_optimizer | personal).items()}
        packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
        state = ferrule.SharedState(
            {name: as_numbers(tensor) for name, tensor in packed.items()},
            best[1],
            may_differ=personal,
        )
        try:
            report = communicator.sync(state, strategy="popular" if own == best else "receive_only")
        finally:
            if not state.valid:
                self.standing = Standing.BROKEN
        for name in report.diverged:
            if packed[name] is not tensors[name]:
                tensors[name].copy_(packed[name])
        self.steps = report.revision
        self.standing = max(self.standing, Standing.FRESH)
        self.newcomers = {
            peer.id
            for peer, claim in zip(peers, ranking, strict=True)
            if claim[0] != Standing.MEMBER
        }
        return report.members
