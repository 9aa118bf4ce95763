"""The options that encode a call, as the backend and the optimisers take them."""

import numbers

import torch

import ferrule
from ferrule._options import CHOICES, choose

ENCODED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def quantization_for(quantize: object, between_sites: object) -> ferrule.CallOptions:
    """The options for a call, which are empty without a codec."""
    codec = CHOICES["quantize"][choose("quantize", quantize)]
    if between_sites not in (None, False, True):
        raise ferrule.InvalidArgument(f"`between_sites` is {between_sites!r}, and not a bool")
    if codec != "none":
        return {"quantize": codec, "between_sites": bool(between_sites)}
    if between_sites:
        raise ferrule.InvalidArgument("`between_sites` needs a codec in `quantize`")
    return {}


def sparsity_for(top_k: object, value_bits: object) -> ferrule.CallOptions:
    """Likewise, they are empty without `top_k`."""
    if top_k is None:
        if value_bits is not None:
            raise ferrule.InvalidArgument("`value_bits` needs `top_k`")
        return {}
    if not isinstance(top_k, numbers.Real) or not 0 < float(top_k) <= 1:
        raise ferrule.InvalidArgument(
            f"`top_k` is {top_k!r}, and not the share of the values to keep, such as 0.03"
        )
    bits = 2 if value_bits is None else value_bits
    if not isinstance(bits, int) or bits not in (2, 4, 8):
        raise ferrule.InvalidArgument(f"`value_bits` is {value_bits!r}, and not 2, 4 or 8")
    return {"top_k": float(top_k), "value_bits": bits}
