"""Data parallelism among peers that come and go."""

import functools
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

import ferrule
from ferrule.torch._elastic import Elastic, check_count
from ferrule.torch._replica import Replica, local


class GradientAveraging(Elastic):
    """Each `step` applies the mean of the peers' gradients on all survivors, or on none.

    The constructor returns with the run's model, optimiser and scheduler. Every `sync_every` steps
    it repairs members that have drifted, as different processors can make them. `max_grad_norm`
    clips the mean, and a mean that is not finite is skipped. `scaler` is a `GradScaler`.
    """

    _shares_optimizer = True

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
        site_group: dist.ProcessGroup | None = None,
        resume: dict[str, Any] | None = None,
        **options: Unpack[ferrule.JoinOptions],
    ) -> None:
        check_count("sync_every", sync_every)
        self._max_grad_norm, self._sync_every = max_grad_norm, sync_every
        max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
        method = f"GradientAveraging({max_grad_norm=}, {sync_every=})"
        self._scaler = scaler
        replica = Replica(model, optimizer, scheduler, method)
        self._parameters = list(replica.trained.values())
        shards = [local(parameter) for parameter in self._parameters]
        sizes = [shard.numel() for shard in shards]
        dtype = functools.reduce(torch.promote_types, (shard.dtype for shard in shards))
        self._flat = shards[0].new_empty(sum(sizes) + len(sizes), dtype=dtype)
        # Whether each has a gradient. One that no peer has used keeps none, as it would alone.
        *parts, self._used = self._flat.split([*sizes, len(sizes)])
        self._parts = [part.view(shard.shape) for part, shard in zip(parts, shards, strict=True)]
        super().__init__(replica, master, site_group, resume, options)

    def _shared(self) -> dict[str, Tensor]:
        return dict(self._replica.parameters)

    def _begin(self, group: ferrule.Communicator) -> ferrule.Pending:
        """The gradients stay as they are until the step is agreed, so nothing needs restoring."""
        for parameter, part in zip(self._parameters, self._parts, strict=True):
            if parameter.grad is None:
                part.zero_()
            else:
                part.copy_(local(parameter.grad).to_dense())
        self._used.copy_(torch.tensor([each.grad is not None for each in self._parameters]))
        return group.start.all_reduce(self._flat, "avg", restore=False)

    def _step(self) -> None:
        if self._scaler is not None:  # Each peer has a scale of its own.
            self._scaler.unscale_(self._replica.optimizer)
            self._scaler.update()
        someone_waits = self._commit(self._begin)
        if self._is_finite(self._flat):
            self._apply_mean()
        else:
            self.contributors = ()
        self._count_step()
        if someone_waits:
            self._admit()
        if someone_waits or self.steps % self._sync_every == 0:
            self._sync()

    def _apply_mean(self) -> None:
        for parameter, part, used in zip(
            self._parameters, self._parts, self._used.tolist(), strict=True
        ):
            if not used:
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            if parameter.grad.is_sparse:
                parameter.grad = part.to(parameter).to_sparse(1)
            else:
                local(parameter.grad).copy_(part)
        if self._max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
        self._replica.optimizer.step()

    def _after_sync(self) -> None:
        """The sync has written into the model itself."""

    def _finish(self) -> None:
        """Nothing is in flight between steps."""
