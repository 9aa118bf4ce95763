"""Ferrule for PyTorch: the backend "ferrule", and optimisers for elastic training.

See docs/pytorch.md and docs/elastic.md.
"""

import ferrule_plugin
from ferrule.torch._averaging import GradientAveraging
from ferrule.torch._buffers import shared_tensor
from ferrule.torch._diloco import DiLoCo
from ferrule.torch._sampler import ElasticSampler

__all__ = ["DiLoCo", "ElasticSampler", "GradientAveraging", "shared_tensor"]

ferrule_plugin.register()
