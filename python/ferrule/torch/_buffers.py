"""Tensors in memory that the peers of one host map."""

import torch

from ferrule._buffers import Shape, shared_bytes


def shared_tensor(shape: Shape, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """As `ferrule.shared_array`, for a tensor on the CPU."""
    data, sizes = shared_bytes(shape, dtype.itemsize)
    if data.size == 0:
        return torch.zeros(sizes, dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).view(sizes)
