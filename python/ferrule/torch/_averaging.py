"""Data parallelism among peers that come and go."""

import contextlib
import itertools
import math
from typing import Any, Unpack

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

import ferrule
from ferrule.torch._elastic import Elastic, check_count
from ferrule.torch._flat_gradients import FlatGradients
from ferrule.torch._gradients import Gradients
from ferrule.torch._membership import Evicted
from ferrule.torch._quantization import ENCODED_TYPES, quantization_for
from ferrule.torch._schedules import Rates
from ferrule.torch._training_state import TrainingState

# What each peer tells the others beside its gradients. Its rates follow these columns.
_STEPS, _IS_STALE, _HAS_OVERFLOWED, _LOSS, _PATTERN = range(5)
_DEAL, _RATES = slice(5, 7), slice(7, None)

# Before gradients can resume, the peers must have heard each other's news. Smaller ones are sent
# again in less time than those waits would add up to.
_LEAST_RESUMED_BYTES = 4 << 20


class _Skipped(Exception):
    """There is no mean to apply. It ends the optimiser's `step` from inside a closure."""


def _are_alike(news: npt.NDArray[np.float64]) -> bool:
    """Whether the mean over any of the peers is a sound gradient for every parameter."""
    patterns = news[:, _PATTERN]
    return not news[:, _IS_STALE].any() and bool(0 <= patterns.min() == patterns.max())


class GradientAveraging(Elastic):
    """Each `step` applies the mean of the peers' gradients on all survivors, or on none.

    The constructor returns with the run's model, optimiser and scheduler. Every `sync_every` steps
    it repairs members that have drifted, as different processors can make them. `max_grad_norm`
    clips the mean, and a mean that is not finite is skipped. `quantize` names a codec for the
    gradients, which `between_sites` limits to their way from one site to another. `scaler` is a
    `GradScaler`.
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
        quantize: str | None = None,
        between_sites: bool = False,
        site_group: dist.ProcessGroup | None = None,
        resume: dict[str, Any] | None = None,
        may_found: bool | None = None,
        **options: Unpack[ferrule.JoinOptions],
    ) -> None:
        check_count("sync_every", sync_every)
        max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
        self._max_grad_norm, self._sync_every = max_grad_norm, sync_every
        method = f"GradientAveraging({max_grad_norm=}, {sync_every=})"
        self._quantization = quantization_for(quantize, between_sites)
        if self._quantization:
            method += f", quantised as {self._quantization['quantize']}"
            method += " between sites" if between_sites else ""
        training = TrainingState(model, optimizer, scheduler, scaler, method)
        self._flat = FlatGradients(list(training.trained.values()))
        if self._quantization and self._flat.buffer.dtype not in ENCODED_TYPES:
            raise ferrule.InvalidArgument(
                f"`quantize` has no codec for gradients of {self._flat.buffer.dtype}"
            )
        self._rates = Rates(optimizer)
        self._syncs_before_step = self._syncs_after_step = False
        super().__init__(training, master, site_group, resume, may_found, options)

    def _after_entry(self) -> None:
        """A program may load a checkpoint between the constructor and its first step."""
        self._syncs_before_step = True

    def _before_first_step(self, gradients: Gradients) -> None:
        training = self._training
        if training.device != self._first_device:
            self._flat = FlatGradients(list(training.trained.values()))
        if self._has_ignored_a_state:  # The model is of that checkpoint, so it starts over.
            training.lifecycle.start_over()

    def _update(self, gradients: Gradients) -> None:
        training = self._training
        if self._syncs_before_step:
            sync = self._sync()
            self._syncs_before_step = False
            gradients.are_stale |= sync.is_behind or bool(sync.diverged)
        with contextlib.suppress(_Skipped):
            if gradients.closure is None:
                self._average(gradients)
                training.inner.optimizer.step()
            else:
                training.inner.optimizer.step(lambda: self._average(gradients))

    def _average(self, gradients: Gradients) -> Any:
        """Replaces the gradients by their mean. Returns the mean of the closure's losses."""
        training, flat = self._training, self._flat
        loss = None if gradients.closure is None else gradients.evaluate()
        rates = self._rates.read()
        number = math.nan if loss is None else float(torch.as_tensor(loss).detach().double().mean())
        flags = gradients.are_stale, gradients.have_overflowed
        # The shards of a site, and the evaluations of a closure, must have the same contributors.
        may_resume = (
            flat.buffer.nbytes >= _LEAST_RESUMED_BYTES and self._membership.site.shards == 1
        )
        needs_news = may_resume or bool(self._quantization)
        pattern = flat.pattern() if needs_news and gradients.closure is None else -1
        own = np.array(
            [self.steps, *flags, number, pattern, *training.deal.bounds(), *rates], np.float64
        )
        news, rank = own, 0
        calls: list[ferrule.Pending] = []

        def begin(group: ferrule.Communicator) -> list[ferrule.Pending]:
            """The gradients stay as they are until the step is agreed, so nothing is restored."""
            nonlocal news, rank, calls
            news, rank = np.empty((group.size, len(own))), group.rank
            if gradients.are_stale:
                flat.read_nothing()
            else:
                flat.read()
            calls = [group.start.all_gather(own, news)]
            if needs_news:
                calls[0].wait()
            are_alike = needs_news and _are_alike(news)
            policy = "resume" if may_resume and are_alike else "fail"
            buffer = flat.buffer
            options: ferrule.CallOptions = {"on_peer_loss": policy, "restore": False}
            # A codec would blur the flags, and the marks of missing values. Peers that are alike
            # have the same flags already, and no use for the marks.
            if self._quantization and are_alike:
                buffer, options = flat.values, options | self._quantization
            calls.append(group.start.all_reduce(buffer, "avg", **options))
            return calls

        self._commit(begin)
        members, ranges = calls[0].wait().contributors, calls[1].wait().ranges
        training.deal.agree(news[:, _DEAL].tolist(), members, rank)
        steps = news[:, _STEPS]
        # A member that has gone back to a checkpoint alone has the rates of an earlier step.
        self._rates.follow(rates, news[steps.argmax(), _RATES].tolist())
        self._syncs_after_step = steps.min() < steps.max() or (steps[0] + 1) % self._sync_every == 0
        is_fresh = news[:, _IS_STALE] == 0
        is_sound = is_fresh.any() and not news[is_fresh, _HAS_OVERFLOWED].any()
        if is_sound and not is_fresh.all():
            flat.buffer.mul_(len(members) / int(is_fresh.sum()))
        if not self._is_finite(flat.buffer, bool(is_sound)):
            self._contributors = ()
            raise _Skipped
        fresh = tuple(itertools.compress(members, is_fresh))
        self._contributors = max((each.contributors for each in ranges), key=len, default=fresh)
        flat.write()
        if self._max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(training.trained.values(), self._max_grad_norm)
        mean = float(news[is_fresh, _LOSS].mean())
        return torch.full_like(loss, mean) if isinstance(loss, torch.Tensor) else mean

    def _after_step(self) -> None:
        if self._syncs_after_step:
            self._syncs_after_step = False
            with contextlib.suppress(Evicted):  # The next step finds that out, and joins again.
                self._sync()
