"""The wrapped optimiser's state, by the names of its parameters.

PyTorch numbers the parameters in the order in which they were listed, and that order may differ
between peers, and between one start of a program and the next.
"""

from typing import Any

import torch
from torch import Tensor

import ferrule

# The last three choose kernels, so each peer keeps its own.
_OWN_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")


def _as_saved(loaded: Any, saved: Any) -> Any:
    """Undoes `load_state_dict`'s casts to the parameter's type, and what it does to strings."""
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _as_saved(item, saved.get(key, item)) for key, item in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_as_saved, loaded, saved))
    return saved if isinstance(saved, str) else loaded


def _numbers(saved: dict[str, Any]) -> list[int]:
    return [number for group in saved["param_groups"] for number in group["params"]]


def by_name(saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The state in a `state_dict` whose parameters have these names, without the settings."""
    if not {"state", "param_groups"} <= saved.keys() or len(_numbers(saved)) != len(names):
        raise ferrule.InvalidArgument(
            f"the optimiser's `state_dict` lacks `state`, or `param_groups` with {len(names)} "
            "parameters"
        )
    name_of = dict(zip(_numbers(saved), names, strict=True))
    state = saved["state"]
    return {
        "parameters": {name_of[key]: each for key, each in state.items() if key in name_of},
        "common": {key: each for key, each in state.items() if key not in name_of},
        "more": {key: each for key, each in saved.items() if key not in ("state", "param_groups")},
    }


def settings_of(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key not in _OWN_SETTINGS} for group in groups
    ]


class Inner:
    def __init__(self, optimizer: torch.optim.Optimizer, name_of: dict[Tensor, str]) -> None:
        self.optimizer = optimizer
        self._listed = self._list()
        if not all(parameter in name_of for parameter in self._listed):
            raise ferrule.InvalidArgument("the optimiser has a parameter that the model lacks")
        self.names = [name_of[parameter] for parameter in self._listed]
        self.group_of = {
            name_of[parameter]: index
            for index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }

    def _list(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def check_unchanged(self) -> None:
        if list(map(id, self._list())) != list(map(id, self._listed)):
            raise ferrule.InvalidArgument(
                "the optimiser's parameters have changed; close this wrapper, and make a new one"
            )

    def is_unused(self) -> bool:
        """Some optimisers, such as Adagrad, have state before their first step."""
        states = self.optimizer.state.values()
        return all(
            isinstance(each, dict) and (not each or each.get("step") == 0) for each in states
        )

    def state(self) -> dict[str, Any]:
        return by_name(self.optimizer.state_dict(), self.names)

    def load_state(self, named: dict[str, Any], casts: bool = False) -> None:
        """With `casts`, the state takes the types of the parameters, as in PyTorch."""
        optimizer, own = self.optimizer, self.optimizer.state_dict()
        number_of = dict(zip(self.names, _numbers(own), strict=True))
        state = {number_of[name]: each for name, each in named["parameters"].items()}
        groups = optimizer.param_groups
        optimizer.load_state_dict(
            named["more"] | {"state": state | named["common"], "param_groups": own["param_groups"]}
        )
        optimizer.param_groups = groups  # The program may hold on to these.
        for name, parameter in zip(self.names, self._listed, strict=True):
            if not casts and name in named["parameters"] and parameter in optimizer.state:
                loaded = optimizer.state[parameter]
                loaded.update(_as_saved(loaded, named["parameters"][name]))

    def settings(self) -> list[dict[str, Any]]:
        return settings_of(self.optimizer.param_groups)

    def load_settings(self, settings: list[dict[str, Any]]) -> None:
        for group, theirs in zip(self.optimizer.param_groups, settings, strict=True):
            for key, value in theirs.items():
                own = group.get(key)
                if isinstance(own, Tensor) and own.shape == getattr(value, "shape", ()):
                    own.copy_(value)  # A compiled step reads it where it lies.
                else:
                    group[key] = value.clone() if isinstance(value, Tensor) else value
