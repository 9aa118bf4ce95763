"""A model's parameters by name, and the rest of what its `state_dict` holds."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import ferrule
from ferrule.torch._parcel import Packed, refusal
from ferrule.torch._tensors import is_dense


def _plain_name(name: str) -> str:
    """So that peers that compile the model can train with peers that do not."""
    return name.replace("_orig_mod.", "")


def check_dense(name: str, parameter: Tensor) -> None:
    if torch.nn.parameter.is_lazy(parameter):
        raise ferrule.InvalidArgument(f'"{name}" has no shape yet; run the model once first')
    if not is_dense(parameter):
        raise ferrule.InvalidArgument(
            f'"{name}" is no dense tensor with values, but a {type(parameter.data).__name__} '
            f"of {parameter.dtype} and {parameter.layout} on {parameter.device}"
        )


class ModelState:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.parameters: dict[str, Tensor] = {
            _plain_name(name): each for name, each in model.named_parameters()
        }
        for name, parameter in self.parameters.items():
            check_dense(name, parameter)
        fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import.
        self.is_under_first_fsdp = bool(fsdp and fsdp.FullyShardedDataParallel.fsdp_modules(model))
        for path, value in Packed({"the model's": self.rest()}).left_behind.items():
            if not callable(value):
                raise refusal(path, type(value).__name__)

    def _modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for prefix, module in self._model.named_modules():
            yield _plain_name(f"{prefix}.".removeprefix(".")), module

    def _saved(self) -> dict[str, Any]:
        """A model's own `state_dict` may leave parts out, as one that saves only adapters does."""
        if self.is_under_first_fsdp:  # It would gather the whole model.
            return {}
        return torch.nn.Module.state_dict(self._model, keep_vars=True)

    def rest(self) -> dict[str, Any]:
        """It leaves out the buffers that are not saved either, such as caches."""
        buffers = {
            prefix + name: buffer
            for prefix, module in self._modules()
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set
        }
        saved = self._saved()
        known = {*map(id, self._model.parameters()), *map(id, self._model.buffers())}
        extra = {
            _plain_name(key): value
            for key, value in saved.items()
            if id(value) not in known or key.endswith("_extra_state")
        }
        return {"buffers": buffers, "extra state": extra}

    def load_rest(self, rest: dict[str, Any]) -> None:
        """A buffer may have another size here, or may not exist yet."""
        modules = dict(self._modules())
        for path, buffer in rest["buffers"].items():
            prefix, dot, name = path.rpartition(".")
            if (module := modules.get(prefix + dot)) is None:
                raise ferrule.InvalidArgument(
                    f'the run has "{path}", and this peer lacks "{prefix}"'
                )
            own = module._buffers.get(name)
            if buffer is not None and own is not None:
                buffer = buffer.to(own.device)
            vars(module).pop(name, None)
            module._buffers[name] = buffer
        if extra := rest["extra state"]:
            saved = self._saved()
            saved.update({key: extra.get(_plain_name(key), own) for key, own in saved.items()})
            torch.nn.Module.load_state_dict(self._model, saved)
