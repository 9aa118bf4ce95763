"""Ferrule for PyTorch: the backend "ferrule", optimisers for elastic training, and publishing.

See docs/pytorch.md, docs/elastic.md and docs/publishing.md.
"""

import ferrule_plugin
from ferrule.torch._averaging import GradientAveraging
from ferrule.torch._buffers import shared_tensor
from ferrule.torch._diloco import DiLoCo
from ferrule.torch._publishing import Publisher, Subscriber
from ferrule.torch._sampler import ElasticSampler

__all__ = [
    "DiLoCo",
    "ElasticSampler",
    "GradientAveraging",
    "Publisher",
    "Subscriber",
    "shared_tensor",
]

ferrule_plugin.register()
