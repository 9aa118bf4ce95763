"""A model's parameters and persistent buffers, as the state of a publisher or a subscriber."""

import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ferrule
from ferrule.torch._model_state import check_dense
from ferrule.torch._staging import as_numbers
from ferrule.torch._tensors import local, usable_in_place

# What `torch.compile` and activation checkpointing call the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class Shard(NamedTuple):
    number: int
    of: int


def _modules(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Wrappers add nothing to the prefixes, so that only one side need use them."""
    seen.add(id(module))
    yield prefix, module
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, child in module.named_children():
        if id(child) not in seen:
            is_wrapped = name in _WRAPPED or (is_parallel and name == "module")
            yield from _modules(child, prefix if is_wrapped else f"{prefix}{name}.", seen)


def _prepare(prefix: str, module: nn.Module) -> None:
    """Has the module show its weights as parameters, or refuses it."""
    if "_packed_params" in vars(module):
        raise ferrule.InvalidArgument(
            f'"{prefix}_packed_params" holds quantised weights, which are not parameters'
        )
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import.
    if fsdp is None:
        return
    if isinstance(module, fsdp.FullyShardedDataParallel):
        raise ferrule.InvalidArgument(
            "`FullyShardedDataParallel` hides the model's parameters; use `fully_shard`"
        )
    if isinstance(module, fsdp.FSDPModule):
        module.reshard()  # A forward pass may have left gathered copies in the shards' place.


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _identity(tensor: Tensor) -> Hashable:
    """Tied parameters have the same, even as the two objects that `load_state_dict` may leave."""
    if _is_distributed(tensor) or tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied parameter has only its first name. A buffer has each, since `to` unties buffers."""
    tensors: dict[str, Tensor] = {}
    seen: set[Hashable] = set()
    for prefix, module in _modules(model, "", set()):
        _prepare(prefix, module)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                check_dense(prefix + name, parameter)
                if (identity := _identity(parameter)) not in seen:
                    seen.add(identity)
                    tensors[prefix + name] = parameter
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                check_dense(prefix + name, buffer)
                tensors[prefix + name] = buffer
    return tensors


def _is_split(tensor: Any) -> bool:
    return _is_distributed(tensor) and not tensor.placements[0].is_replicate()


def _shard_of(tensors: dict[str, Any]) -> Shard | None:
    """This process's place in the mesh of the `DTensor`s, if there are any."""
    mesh = None
    for name, tensor in tensors.items():
        if not _is_distributed(tensor):
            continue
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor import Shard as Split

        if tuple(tensor.placements) not in ((Split(0),), (Replicate(),)):
            raise ferrule.InvalidArgument(
                f'"{name}" is placed as {tensor.placements}, and only shards of dimension 0 on a '
                "mesh of one dimension can be published"
            )
        if mesh is None:
            mesh = tensor.device_mesh
        elif tensor.device_mesh != mesh:
            raise ferrule.InvalidArgument(f'"{name}" is on another mesh than the tensors before it')
    return None if mesh is None else Shard(mesh.get_local_rank(), mesh.size())


def _write(tensor: Tensor, values: Tensor) -> None:
    # An expanded tensor has a single element for a whole dimension, and `copy_` refuses that.
    for dimension, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.numel() > 0:
            tensor, values = tensor.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
    tensor.copy_(values)


class Weights:
    """Its `state` names each tensor where it lies if it can, and otherwise a copy in host memory.

    Floating-point tensors are in the state as `dtype`, if that is given.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        if not isinstance(model, nn.Module):
            raise ferrule.InvalidArgument(
                f"the model is a {type(model).__name__}, not a torch.nn.Module"
            )
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ferrule.InvalidArgument(
                f"`dtype` is {dtype!r}, and not one of PyTorch's floating-point types"
            )
        self._model = model
        self._dtype = dtype
        self._tensors: dict[str, Tensor] = {}  # By their names in the state, as are the copies.
        self._copies: dict[str, Tensor] = {}
        tensors = _tensors_of(model)
        if not tensors:
            raise ferrule.InvalidArgument("the model has no parameter and no persistent buffer")
        self._outline = self._outline_of(tensors)
        self.shard = _shard_of(tensors)
        self.state = ferrule.SharedState(self._arrays_for(tensors, read=True))

    def follow(self, *, read: bool) -> None:
        """Finds the model's tensors where they are now. With `read`, it refreshes the copies."""
        tensors = _tensors_of(self._model)
        outline = self._outline_of(tensors)
        for name in self._outline | outline:
            before, now = self._outline.get(name), outline.get(name)
            if before != now:
                absent = "absent or tied to another"
                raise ferrule.InvalidArgument(
                    f'"{name}" was {before or absent} at `open`, and is now {now or absent}'
                )
        self.state._arrays.update(self._arrays_for(tensors, read))

    def land(self) -> None:
        """Completes the model after the state has been written."""
        # Inference mode also allows writes to tensors that were made in it.
        with torch.inference_mode():
            for name, copy in self._copies.items():
                _write(self._tensors[name], copy)
        # Autograd must refuse a graph from before, and autocast must drop the casts that it keeps.
        torch.autograd.graph.increment_version(list(self._tensors.values()))
        torch.clear_autocast_cache()

    def _type_for(self, tensor: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype

    def _outline_of(self, tensors: dict[str, Tensor]) -> dict[str, str]:
        return {
            name: self._form_of(tensor) + (" in shards" if _is_split(tensor) else "")
            for name, tensor in tensors.items()
        }

    def _form_of(self, tensor: Tensor) -> str:
        return f"{str(self._type_for(tensor)).removeprefix('torch.')}{list(tensor.shape)}"

    def _arrays_for(self, tensors: dict[str, Tensor], read: bool) -> dict[str, Tensor]:
        # A state knows no shapes and only some types, so they are compared as a part of the names.
        gives_whole_tensors = self.shard is None or self.shard.number == 0
        self._tensors = {
            f"{name}: {self._form_of(tensor)}": local(tensor)
            for name, tensor in tensors.items()
            if gives_whole_tensors or _is_split(tensor)
        }
        # A call is ordered with one stream, so only one GPU's tensors can stay where they are.
        gpu = next((each.device for each in self._tensors.values() if each.is_cuda), None)
        in_place = usable_in_place(
            {
                name: tensor
                for name, tensor in self._tensors.items()
                if tensor.dtype == self._type_for(tensor)
                and (tensor.is_cpu or tensor.device == gpu)
            }
        )
        with torch.inference_mode():
            self._copies = {
                name: self._copy_of(name, read) for name in self._tensors if name not in in_place
            }
            return {name: as_numbers(each) for name, each in (self._tensors | self._copies).items()}

    def _copy_of(self, name: str, read: bool) -> Tensor:
        tensor, copy = self._tensors[name], self._copies.get(name)
        if copy is None:
            copy = torch.empty(tensor.shape, dtype=self._type_for(tensor), device="cpu")
        elif not read:
            return copy
        # A GPU casts first, so that fewer bytes cross the bus.
        return copy.copy_(tensor if tensor.is_cpu else tensor.to(copy.dtype))
