"""Nested state, split into a small text and the tensors that travel beside it.

The text is read with `weights_only`, so a peer never runs code that another one sent. A value that
this rules out, such as a function, stays behind, and the receiver keeps its own.
"""

import collections
import io
import pickle
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

import ferrule
from ferrule.torch._tensors import is_dense, local

Path: TypeAlias = tuple[Hashable, ...]

_SIMPLE = (type(None), bool, int, float, complex, str, bytes)
_MISSING = object()


class Slot(NamedTuple):
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]


def on_host(slot: Slot) -> Tensor:
    return torch.zeros(slot.local_shape, dtype=slot.dtype, device="cpu")


def to_bytes(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def from_bytes(text: bytes) -> Any:
    return torch.load(io.BytesIO(text), map_location="cpu", weights_only=True)


def _can_travel(value: Any) -> bool:
    try:
        from_bytes(to_bytes(value))
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def _child(parent: Any, key: Any) -> Any:
    if isinstance(parent, dict):
        return parent.get(key, _MISSING)
    has_index = isinstance(parent, list | tuple | collections.deque) and isinstance(key, int)
    return parent[key] if has_index and key < len(parent) else _MISSING


def refusal(path: Path, kind: str) -> ferrule.InvalidArgument:
    return ferrule.InvalidArgument(
        f"{' / '.join(map(str, path))} is a {kind}, which cannot be given to another peer; use "
        "tensors and built-in types, or allow it with `torch.serialization.add_safe_globals`"
    )


class Packed:
    """With `by_value`, the tensors are in the text too."""

    def __init__(self, state: Any, by_value: bool = False) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.left_behind: dict[Path, Any] = {}
        self._by_value = by_value
        self._slots: dict[str, Slot] = {}
        self._names: dict[int, str] = {}  # Several places may hold one tensor.
        self._tree = self._pack(state, ())

    def text(self) -> bytes:
        return to_bytes((self._tree, {name: tuple(slot) for name, slot in self._slots.items()}))

    def _pack(self, value: Any, path: Path) -> tuple[str, Any]:
        if type(value) in _SIMPLE:
            return "value", value
        if isinstance(value, np.generic):  # Schedules often compute these.
            return "value", value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return "array", torch.from_numpy(value.copy())
        if isinstance(value, Tensor) and is_dense(value) and not self._by_value:
            return "tensor", self._name_of(value, path)
        if type(value) in (list, tuple, collections.deque):
            items = [self._pack(item, (*path, index)) for index, item in enumerate(value)]
            return type(value).__name__, (items, getattr(value, "maxlen", None))
        is_dict = type(value) in (dict, collections.OrderedDict, collections.defaultdict)
        if is_dict and all(type(key) in _SIMPLE for key in value):
            return "dict", {key: self._pack(item, (*path, key)) for key, item in value.items()}
        if not callable(value) and _can_travel(value):
            return "value", value
        self.left_behind[path] = value
        return "own", type(value).__name__

    def _name_of(self, tensor: Tensor, path: Path) -> str:
        name = self._names.setdefault(id(tensor), repr(path))
        if name not in self.tensors:
            self.tensors[name] = tensor
            self._slots[name] = Slot(
                path, tensor.dtype, tuple(tensor.shape), tuple(local(tensor).shape)
            )
        return name


class Unpacked:
    """Another peer's state, whose `tensors` have yet to get their values.

    Where `own` has a fitting tensor in the same place, that one is used, and its name is in
    `reused`. `allocate` makes the others.
    """

    def __init__(self, text: bytes, own: Any, allocate: Callable[[Slot], Tensor] = on_host) -> None:
        tree, slots = from_bytes(text)
        self.tensors: dict[str, Tensor] = {}
        self.reused: set[str] = set()
        self._slots = {name: Slot(*slot) for name, slot in slots.items()}
        self._allocate = allocate
        self._taken: set[int] = set()
        self.state = self._build(tree, own, ())

    def _build(self, tree: tuple[str, Any], own: Any, path: Path) -> Any:
        kind, content = tree
        if kind == "value":
            return content
        if kind == "array":
            return content.numpy()
        if kind == "tensor":
            if content not in self.tensors:
                self.tensors[content] = self._tensor_for(content, own)
            return self.tensors[content]
        if kind == "own":
            if own is _MISSING:
                raise refusal(path, content)
            return own
        if kind == "dict":
            built = own.copy() if isinstance(own, dict) else {}  # It may have default values.
            built.clear()
            for key, item in content.items():
                built[key] = self._build(item, _child(own, key), (*path, key))
            return built
        trees, longest = content
        items = [self._build(item, _child(own, at), (*path, at)) for at, item in enumerate(trees)]
        if kind == "deque":
            return collections.deque(items, longest)
        return items if kind == "list" else tuple(items)

    def _tensor_for(self, name: str, own: Any) -> Tensor:
        slot = self._slots[name]
        if isinstance(own, Tensor) and is_dense(own) and id(own) not in self._taken:
            part = local(own)
            if (part.dtype, part.shape) == (slot.dtype, slot.local_shape) and all(part.stride()):
                self._taken.add(id(own))
                self.reused.add(name)
                return own
        return self._allocate(slot)
