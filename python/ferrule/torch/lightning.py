"""An elastic optimiser under Lightning's `Trainer`. See docs/frameworks.md."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

import ferrule
from ferrule.torch._elastic import Elastic

__all__ = ["ElasticCallback"]


def _optimizer_of(trainer: Trainer) -> Elastic:
    match trainer.optimizers:
        case [Elastic() as optimizer]:
            return optimizer
    raise ferrule.InvalidArgument("`configure_optimizers` must return one elastic optimiser")


def _follow_the_run(trainer: Trainer) -> None:
    steps, loop = _optimizer_of(trainer).steps, trainer.fit_loop.epoch_loop
    counter = loop.automatic_optimization.optim_progress.optimizer.step.total
    if not trainer.lightning_module.automatic_optimization:
        counter = loop.manual_optimization.optim_step_progress.total
    missed = steps - trainer.global_step
    counter.ready += missed
    counter.completed += missed
    loop._batches_that_stepped += missed  # Loggers count by this.


class ElasticCallback(Callback):
    """Keeps the trainer's step at the run's, and leaves the run when training ends."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _optimizer_of(trainer)._refuse_to_jump("Lightning's Trainer")
        _follow_the_run(trainer)

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any, **more: Any) -> None:
        _follow_the_run(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _optimizer_of(trainer).close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, Elastic):
                optimizer._abort()
