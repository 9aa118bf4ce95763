"""An elastic optimiser under the Hugging Face `Trainer`. See docs/frameworks.md."""

from typing import Any

from transformers import TrainerCallback

from ferrule.torch._elastic import Elastic

__all__ = ["ElasticCallback"]


class ElasticCallback(TrainerCallback):  # type: ignore[misc]
    """Keeps the trainer's step at the run's, and leaves the run when training ends."""

    def __init__(self, optimizer: Elastic) -> None:
        optimizer._refuse_to_jump("the Hugging Face Trainer")
        self._optimizer = optimizer

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        state.global_step = self._optimizer.steps

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        state.global_step = self._optimizer.steps - 1  # The trainer is about to count this one.

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._optimizer._leave()  # The trainer has loaded the weights that it shall end with.
        else:
            self._optimizer.close()
