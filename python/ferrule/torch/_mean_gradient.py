"""The method of `GradientAveraging`: every step applies the mean of the peers' gradients."""

import contextlib
import itertools
import logging
import math
from typing import Any

import torch

import ferrule
from ferrule.torch._backward_overlap import Overlap
from ferrule.torch._buckets import Buckets
from ferrule.torch._flat_gradients import FlatGradients
from ferrule.torch._gradients import Gradients
from ferrule.torch._membership import Evicted
from ferrule.torch._news import News, Own
from ferrule.torch._quantization import ENCODED_TYPES
from ferrule.torch._run import Method, Run
from ferrule.torch._schedules import Rates

_log = logging.getLogger("ferrule")

# Before gradients can resume, the peers must have heard each other's news. Smaller ones are sent
# again in less time than those waits would add up to.
_LEAST_RESUMED_BYTES = 4 << 20


class _Skipped(Exception):
    """There is no mean to apply. It ends the optimiser's `step` from inside a closure."""


class MeanGradient(Method):
    """Large gradients of peers that are alike live in the buffer, and are averaged there by calls
    that resume. All others are copied to it, so that a call that fails can be made again."""

    def __init__(
        self,
        run: Run,
        encoding: ferrule.CallOptions,
        max_grad_norm: float | None,
        sync_every: int,
        may_overlap: bool,
    ) -> None:
        super().__init__(run)
        self._encoding, self._may_overlap = encoding, may_overlap
        self._max_grad_norm, self._sync_every = max_grad_norm, sync_every
        self._lay_out()
        if encoding and self._flat.buffer.dtype not in ENCODED_TYPES:
            raise ferrule.InvalidArgument(
                f"`quantize` has no codec for gradients of {self._flat.buffer.dtype}"
            )
        self._rates = Rates(self._training.inner.optimizer)
        self._syncs_before_step = self._syncs_after_step = self._has_weights = False

    def _lay_out(self) -> None:
        membership = self._run.membership
        self._device, self._flat = self._training.device, FlatGradients(self._training.trained)
        self._buckets = Buckets(self._flat, self._encoding)
        self._overlap = Overlap(self._flat, self._buckets, lambda: membership.communicator)
        # The shards of a site must have the same contributors.
        is_large = self._flat.buffer.nbytes >= _LEAST_RESUMED_BYTES
        self._may_resume = is_large and membership.site.shards == 1

    def after_entry(self) -> None:
        """A program may load a checkpoint between the constructor and its first step."""
        self._syncs_before_step = True
        self._overlap.begin_step(order=None)

    def before_first_step(self, gradients: Gradients) -> None:
        if self._training.device != self._device:
            self._lay_out()
        if self._run.has_ignored_a_state:  # The model is of that checkpoint, so it starts over.
            self._training.lifecycle.start_over()

    def before_loop_call(self) -> None:
        self._overlap.before_loop_call()

    def release(self) -> None:
        self._overlap.watch(is_wanted=False)

    def update(self, gradients: Gradients) -> None:
        inner = self._training.inner.optimizer
        self._run.admit()
        if self._syncs_before_step:
            sync = self._run.sync()
            self._syncs_before_step = False
            gradients.are_stale |= sync.is_behind or bool(sync.diverged)
        with contextlib.suppress(_Skipped):
            if gradients.closure is None:
                self._average(gradients)
                inner.step()
            else:
                inner.step(lambda: self._average(gradients))

    def count_step(self) -> None:
        super().count_step()
        if self._syncs_after_step:
            self._syncs_after_step = False
            try:
                self._run.sync()
            except Evicted:  # The next step finds that out, and joins again.
                self._overlap.begin_step(order=None)

    def _average(self, gradients: Gradients) -> Any:
        """Replaces the gradients by their mean. Returns the mean of the closure's losses."""
        run, training, flat = self._run, self._training, self._flat
        loss = None if gradients.closure is None else gradients.evaluate()
        rates = self._rates.read()
        news, reports = self._exchange(gradients, loss, rates)
        training.deal.agree(news.bounds(), news.members, news.rank)
        self._rates.follow(rates, news.rates())
        steps, factors = news["steps"], news.factors()
        self._syncs_after_step = steps.min() < steps.max() or (steps[0] + 1) % self._sync_every == 0
        counts = factors > 0
        is_sound = bool(counts.any() and not news["has_overflowed"][counts].any())
        if news["is_spoilt"].any():
            is_sound = False
            _log.warning(
                "this update is skipped: after its gradients were sent, a peer has changed or "
                "dropped them, or has passed a weight; `overlap=False` allows that at any step"
            )
        if is_sound and reports:
            self._weigh(reports, dict(zip(news.members, factors.tolist(), strict=True)))
        ranges = [each for report in self._overlap.reports + reports for each in report.ranges]
        self._prepare_next_step(news)
        if not run.is_finite(flat.buffer, is_sound):
            run.contributors = ()
            raise _Skipped
        counted = tuple(itertools.compress(news.members, counts))
        run.contributors = max((each.contributors for each in ranges), key=len, default=counted)
        flat.write()
        if self._max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(training.trained.values(), self._max_grad_norm)
        mean = float((news["loss"][counts] * factors[counts]).sum() / factors.sum())
        return torch.full_like(loss, mean) if isinstance(loss, torch.Tensor) else mean

    def _own_news(self, gradients: Gradients, loss: Any) -> Own:
        has_mean, is_spoilt, is_steady = self._overlap.end_step()
        gradients.are_stale |= self._overlap.has_failed
        weight, is_plain = gradients.weight, gradients.closure is None
        self._has_weights |= weight is not None
        needs_pattern = is_plain and (self._may_resume or self._encoding)
        return Own(
            self._training.steps,
            math.nan if weight is None else self._run.membership.site.mean(weight),
            gradients.have_overflowed,
            math.nan if loss is None else float(torch.as_tensor(loss).detach().double().mean()),
            self._flat.pattern() if needs_pattern else -1,
            has_mean,
            is_spoilt or (self._overlap.is_on and weight not in (None, 1)),
            would_overlap=is_steady and self._flat.is_home and is_plain and not self._has_weights,
        )

    def _exchange(
        self, gradients: Gradients, loss: Any, rates: list[float]
    ) -> tuple[News, list[ferrule.Report]]:
        """Also returns the reports of the calls that it has made on the buffer, in its order."""
        own, overlap, deal = self._own_news(gradients, loss), self._overlap, self._training.deal
        news: News
        calls: list[ferrule.Pending] = []

        def begin(group: ferrule.Communicator) -> list[ferrule.Pending]:
            nonlocal news, calls
            told = own._replace(weight=0, has_mean=False) if gradients.are_stale else own
            news = News(group, told, deal, rates, overlap.order())
            is_done = overlap.is_on and news["has_mean"].all()
            calls = [] if is_done else self._send(group, gradients, news, told.weight)
            return [news.call, *calls]

        # Most overlapped steps wait for nothing but the news, so the poll goes beside that.
        group = self._run.membership.communicator
        self._run.commit(begin, group.start.count_waiting() if overlap.is_on else None)
        return news, [call.wait() for call in calls]

    def _send(
        self, group: ferrule.Communicator, gradients: Gradients, news: News, weight: float
    ) -> list[ferrule.Pending]:
        flat = self._flat
        are_alike = (self._may_resume or bool(self._encoding)) and news.are_alike()
        resumes = self._may_resume and are_alike
        if not resumes:
            flat.move_out()
        if weight == 0:
            flat.read_nothing()
        else:
            flat.read()
        if weight > 0 and (factor := news.factors()[news.rank]) != 1:
            flat.values.mul_(factor)
        if resumes:
            gradients.are_stale |= flat.is_home  # A second attempt would find them overwritten.
            return [self._buckets.start(group, each) for each in range(len(self._buckets.bounds))]
        # A codec would blur the flags, and the marks of missing values. Peers that are alike have
        # the same flags already, and no use for the marks.
        buffer, encoding = (flat.values, self._encoding) if are_alike else (flat.buffer, {})
        options: ferrule.CallOptions = {**encoding, "restore": False}
        return [group.start.all_reduce(buffer, "avg", **options)]

    def _weigh(self, reports: list[ferrule.Report], factor_of: dict[ferrule.Peer, float]) -> None:
        """The calls have divided by the number of their contributors, and not by their factors."""
        rest = self._flat.values
        for report in reports:
            whole = (ferrule.ReducedRange(0, len(rest), report.contributors),)
            for each in report.ranges or whole:
                part, rest = rest[: each.count], rest[each.count :]
                total = sum(factor_of[peer] for peer in each.contributors)
                if total != len(each.contributors):
                    part.mul_(len(each.contributors) / total)

    def _prepare_next_step(self, news: News) -> None:
        flat = self._flat
        if not (self._may_overlap and self._may_resume and flat.can_be_home and news.are_alike()):
            flat.move_out()
        else:
            flat.is_home = True
        self._overlap.watch(flat.is_home)
        # A newcomer is admitted before the calls of its first step.
        is_agreed = news["would_overlap"].all() and news.are_alike() and not self._run.someone_waits
        self._overlap.begin_step(news.order() if is_agreed else None)
