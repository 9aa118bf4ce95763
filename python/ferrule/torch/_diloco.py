"""DiLoCo: peers train alone for a round, then step together along the mean of their changes."""

from collections.abc import Iterator
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

import ferrule
from ferrule._options import CHOICES, choose
from ferrule.torch._elastic import Elastic, check_count
from ferrule.torch._replica import Replica, local


class DiLoCo(Elastic):
    """Every `inner_steps` calls of `step` end a round, with an outer step of Nesterov SGD.

    With `overlap`, a round's changes cross the network during the next round, and are applied at
    its end. `quantize` names a codec for them. Peers come in between rounds. The outer state takes
    16 bytes of host memory for each trained value. `scaler` is a `GradScaler`.
    """

    _shares_optimizer = False

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        master: str | None = None,
        *,
        inner_steps: int = 100,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        overlap: bool = False,
        quantize: str | None = None,
        scheduler: Any = None,
        scaler: Any = None,
        site_group: dist.ProcessGroup | None = None,
        resume: dict[str, Any] | None = None,
        **options: Unpack[ferrule.JoinOptions],
    ) -> None:
        check_count("inner_steps", inner_steps)
        outer_lr, outer_momentum, overlap = float(outer_lr), float(outer_momentum), bool(overlap)
        quantize = CHOICES["quantize"][choose("quantize", quantize)]
        self._inner_steps, self._overlap, self._quantize = inner_steps, overlap, quantize
        self._outer_lr, self._outer_momentum = outer_lr, outer_momentum
        method = f"DiLoCo({inner_steps=}, {outer_lr=}, {outer_momentum=}, {overlap=}, {quantize=})"
        self._scaler = scaler
        replica = Replica(model, optimizer, scheduler, method)
        self._parameters = list(replica.trained.values())
        count = sum(local(parameter).numel() for parameter in self._parameters)
        self._weights, self._momentum, self._change, self._sum = (
            torch.zeros(count, dtype=torch.float32, device="cpu") for _ in range(4)
        )
        for shard, part in self._pairs(self._weights):
            part.copy_(shard)
        self._in_flight: ferrule.Pending | None = None
        self._idle: set[int] = set()  # The ids of peers that add zeros, since they have just come.
        super().__init__(replica, master, site_group, resume, options)

    def state_dict(self) -> dict[str, Any]:
        """As of the last outer step. Changes that are still crossing the network are left out."""
        outer = {"outer_weights": self._weights.clone(), "outer_momentum": self._momentum.clone()}
        return super().state_dict() | outer

    def _resume(self, saved: dict[str, Any]) -> None:
        super()._resume(saved)
        if saved["outer_weights"].shape != self._weights.shape:
            raise ferrule.InvalidArgument("`resume` is of a model of another size")
        self._weights.copy_(saved["outer_weights"])
        self._momentum.copy_(saved["outer_momentum"])

    def _pairs(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        shards = [local(parameter) for parameter in self._parameters]
        for shard, part in zip(shards, flat.split([each.numel() for each in shards]), strict=True):
            yield shard, part.view(shard.shape)

    def _shared(self) -> dict[str, Tensor]:
        replica = self._replica
        frozen = {
            name: each for name, each in replica.parameters.items() if name not in replica.trained
        }
        return frozen | {"outer weights": self._weights, "outer momentum": self._momentum}

    def _begin(self, group: ferrule.Communicator) -> ferrule.Pending:
        begun, self._in_flight = self._in_flight, None
        return begun or group.start.all_reduce(
            self._change, out=self._sum, quantize=self._quantize, on_peer_loss="retry"
        )

    def _measure_change(self) -> None:
        """From where the round began, which is the outer weights as rounded to the model's type."""
        for (shard, start), (_, change) in zip(
            self._pairs(self._weights), self._pairs(self._change), strict=True
        ):
            torch.sub(start.to(shard.dtype).float(), shard.to(change), out=change)
        if not self._is_finite(self._change):
            raise ferrule.Error("this peer's weights are not finite, so it leaves the run")

    def _step_outer(self) -> None:
        self.contributors = tuple(peer for peer in self.contributors if peer.id not in self._idle)
        if not self.contributors:
            return
        # One rounding for each operation, and no fused ones, so any processor gives the same bits.
        mean = self._sum.div_(len(self.contributors))
        self._momentum.mul_(self._outer_momentum).add_(mean)
        self._weights.sub_(mean.add_(self._momentum * self._outer_momentum).mul_(self._outer_lr))

    def _step(self) -> None:
        if self._scaler is None:
            self._replica.optimizer.step()
        else:
            self._scaler.step(self._replica.optimizer)
            self._scaler.update()
        self._count_step()
        if self.steps % self._inner_steps != 0:
            return
        if self._overlap:
            someone_waits = self._commit(self._begin)
            self._measure_change()
        else:
            self._measure_change()
            someone_waits = self._commit(self._begin)
        self._step_outer()
        if someone_waits:
            self._admit()
        self._sync()

    def _load_weights(self) -> None:
        for shard, part in self._pairs(self._weights):
            shard.copy_(part)

    def _after_sync(self) -> None:
        self._load_weights()
        if self._overlap:
            group = self.communicator
            self._idle = self._replica.newcomers
            if group.members[group.rank].id in self._idle:
                self._change.zero_()
            self._in_flight = self._begin(group)

    def _finish(self) -> None:
        """Ends on the outer weights, so the steps of an unfinished round are dropped."""
        if self._overlap:
            self._commit(self._begin)
            self._step_outer()
        self._load_weights()
