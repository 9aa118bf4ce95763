"""Registers the `torch.distributed` backend "ferrule" whenever PyTorch is imported.

It stands outside the package, so that a program that never uses the backend loads no native code.
"""

from typing import Any


def _create(group: Any, options: Any) -> Any:
    from ferrule.torch._backend import create

    return create(group, options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "ferrule" not in dist.Backend.backend_list:
        dist.Backend.register_backend(
            "ferrule", _create, extended_api=True, devices=["cpu", "cuda"]
        )
