"""Data parallelism among peers that come and go."""

import functools
from typing import Any, Unpack

import torch
import torch.distributed as dist

import ferrule
from ferrule.torch._elastic import Elastic, check_count
from ferrule.torch._mean_gradient import MeanGradient
from ferrule.torch._quantization import quantization_for
from ferrule.torch._training_state import TrainingState


class GradientAveraging(Elastic):
    """Each `step` applies the mean of the peers' gradients on all survivors, or on none.

    The constructor returns with the run's model, optimiser and scheduler. Every `sync_every` steps
    it repairs members that have drifted, as different processors can make them. `max_grad_norm`
    clips the mean, and a mean that is not finite is skipped. `quantize` names a codec for the
    gradients, which `between_sites` limits to their way from one site to another. With `overlap`
    they are sent during the backward pass, if the loop allows that. `scaler` is a `GradScaler`.
    With `background_join`, this peer fetches frozen parameters while the members train on.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        master: str | None = None,
        *,
        scheduler: Any = None,
        scaler: Any = None,
        max_grad_norm: float | None = None,
        sync_every: int = 100,
        overlap: bool = True,
        quantize: str | None = None,
        between_sites: bool = False,
        site_group: dist.ProcessGroup | None = None,
        resume: dict[str, Any] | None = None,
        may_found: bool | None = None,
        background_join: bool = True,
        **options: Unpack[ferrule.JoinOptions],
    ) -> None:
        check_count("sync_every", sync_every)
        max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
        method = f"GradientAveraging({max_grad_norm=}, {sync_every=})"
        if encoding := quantization_for(quantize, between_sites):
            method += f", quantised as {encoding['quantize']}"
            method += " between sites" if between_sites else ""
        make = functools.partial(
            MeanGradient,
            encoding=encoding,
            max_grad_norm=max_grad_norm,
            sync_every=sync_every,
            may_overlap=bool(overlap),
        )
        training = TrainingState(model, optimizer, scheduler, scaler, method)
        super().__init__(
            training, make, master, site_group, resume, may_found, background_join, options
        )
