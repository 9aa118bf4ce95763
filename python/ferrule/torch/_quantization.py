"""The options `quantize` and `between_sites`, as the backend and the optimisers take them."""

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
