"""A model's tensors in the form that a communicator takes."""

from collections.abc import Container, Iterable

import torch
from torch import Tensor

from ferrule.torch._staging import as_numbers, is_plain


def local(tensor: Tensor) -> Tensor:
    """This shard's part of a `DTensor`, or the tensor itself, outside autograd."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part.detach()


def reals(tensor: Tensor) -> Tensor:
    """The same, with a complex number as a pair."""
    part = local(tensor)
    return torch.view_as_real(part) if part.is_complex() else part


def is_dense(tensor: Tensor) -> bool:
    """Whether its values are plain numbers in memory."""
    part = local(tensor)
    is_subclass = type(part).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_special = part.is_quantized or part.is_nested or part.is_meta or is_subclass
    return part.layout == torch.strided and not is_special


def usable_in_place(tensors: dict[str, Tensor]) -> set[str]:
    """Those that are contiguous and aligned, and overlap no earlier one."""
    usable, device, end = set(), None, 0
    by_address = sorted(
        tensors.items(), key=lambda item: (item[1].get_device(), item[1].data_ptr())
    )
    for name, tensor in by_address:
        start = tensor.data_ptr()
        overlaps = tensor.device == device and start < end
        if is_plain(tensor) and start % tensor.element_size() == 0 and not overlaps:
            usable.add(name)
            device, end = tensor.device, start + tensor.nbytes
    return usable


class Transit:
    """Gives each tensor an array to be sent from or received into, which is a copy if need be.

    Those in `aside` always get a copy, so that they keep their values until `land`. Copies are in
    host memory, which is less scarce than a GPU's.
    """

    def __init__(self, tensors: dict[str, Tensor], aside: Container[str] = ()) -> None:
        self._tensors = {name: local(tensor) for name, tensor in tensors.items()}
        usable = usable_in_place(self._tensors)
        self._copies = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            for name, tensor in self._tensors.items()
            if name in aside or name not in usable
        }
        self.arrays = {
            name: as_numbers(tensor) for name, tensor in (self._tensors | self._copies).items()
        }

    def land(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._copies:
                self._tensors[name].copy_(self._copies[name])
