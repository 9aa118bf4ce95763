"""DiLoCo: peers train alone for a round, then step together along the mean of their changes."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, Unpack

import torch
import torch.distributed as dist

import ferrule
from ferrule._options import Seconds, milliseconds
from ferrule.torch._elastic import Elastic, check_count, seconds_to_close
from ferrule.torch._membership import Evicted
from ferrule.torch._outer import Needs, Outer
from ferrule.torch._overlap import Overlapped
from ferrule.torch._quantization import quantization_for, sparsity_for
from ferrule.torch._rounds import Rounds
from ferrule.torch._streaming import Streaming
from ferrule.torch._timed import Timed
from ferrule.torch._training_state import TrainingState

_log = logging.getLogger("ferrule")


class _DefaultCount(int):
    """Tells an argument that was left out from the same number written down."""


class _DefaultRate(float):
    """Likewise."""


_INNER_STEPS, _OUTER_LR, _OUTER_MOMENTUM = _DefaultCount(100), _DefaultRate(0.7), _DefaultRate(0.9)
_HIGHEST_SPARSE_OUTER_LR = 2.5
_LONGEST_DEFAULT_DELAY = 10

_STREAMS_ALREADY = "streaming already sends while the peers train"
_NEEDS_COMMON_STEPS = "its turns need peers that are at the same step"
_GUESS_IS_DENSE = "a peer would start from its whole change, of which the others get only a part"
_CONFLICTS = {
    ("overlap", "fragments"): _STREAMS_ALREADY,
    ("overlap", "delay"): _STREAMS_ALREADY,
    ("overlap", "top_k"): _GUESS_IS_DENSE,
    ("overlap", "error_feedback"): _GUESS_IS_DENSE,
    ("overlap", "round_seconds"): "a peer that sits a round out has no change to start from",
    ("fragments", "round_seconds"): _NEEDS_COMMON_STEPS,
    ("delay", "round_seconds"): _NEEDS_COMMON_STEPS,
    ("inner_steps", "round_seconds"): "each of them says when a round ends",
    ("quantize", "top_k"): "`value_bits` says how the values that are kept are encoded",
    ("between_sites", "top_k"): "in one site nothing would be held back, and steps would overshoot",
}


def _refuse_conflicts(**is_given: bool) -> None:
    for (one, other), reason in _CONFLICTS.items():
        if is_given[one] and is_given[other]:
            raise ferrule.InvalidArgument(f"`{one}` does not go with `{other}`: {reason}")


def _delay_for(inner_steps: int, fragments: int, delay: int | None) -> int:
    check_count("fragments", fragments)
    if not (turn := inner_steps // fragments):
        raise ferrule.InvalidArgument(
            f"`fragments` is {fragments}, and a round has only {inner_steps} steps for their turns"
        )
    if delay is None:
        return min(max(3 * turn // 4, 1), _LONGEST_DEFAULT_DELAY)
    if not isinstance(delay, int) or not 0 <= delay <= turn:
        raise ferrule.InvalidArgument(
            f"`delay` is {delay!r}, and not a whole number from 0 to {turn}, the steps until the "
            "next fragment's turn"
        )
    return delay


def _sparse_outer_lr(share: float) -> float:
    """It makes up for what fades while it is held back. A whole change takes no more than 1."""
    return min(round(math.pow(share, -0.25), 1), _HIGHEST_SPARSE_OUTER_LR)


def _seconds(name: str, value: Seconds) -> float:
    if not 0 < (seconds := milliseconds(name, value) / 1000) <= 1e6:
        raise ferrule.InvalidArgument(f"`{name}` is {value!r}, and not from 0.001 to 1e6 seconds")
    return seconds


class DiLoCo(Elastic):
    """Every `inner_steps` calls of `step` end a round, with an outer step of Nesterov SGD.

    `quantize` names a codec for the changes, which `between_sites` limits to their way from one
    site to another. `top_k` sends only that share of a change, and has other defaults for the outer
    step. `fragments` and `delay` stream the changes while the peers train, and `overlap` sends them
    during the next round. `round_seconds` ends rounds by the clock. `scaler` is a `GradScaler`.
    docs/methods.md compares these, and says which go together.

    With `background_join`, this peer fetches the run's state while the members train on. Without
    `fetch_inner_state` it keeps its own inner optimiser's state, and downloads none.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        master: str | None = None,
        *,
        inner_steps: int = _INNER_STEPS,
        outer_lr: float = _OUTER_LR,
        outer_momentum: float = _OUTER_MOMENTUM,
        overlap: bool = False,
        fragments: int | None = None,
        delay: int | None = None,
        round_seconds: Seconds | None = None,
        grace_seconds: Seconds | None = None,
        quantize: str | None = None,
        between_sites: bool = False,
        error_feedback: bool = False,
        top_k: float | None = None,
        value_bits: int | None = None,
        scheduler: Any = None,
        scaler: Any = None,
        site_group: dist.ProcessGroup | None = None,
        resume: dict[str, Any] | None = None,
        may_found: bool | None = None,
        background_join: bool = True,
        fetch_inner_state: bool = True,
        **options: Unpack[ferrule.JoinOptions],
    ) -> None:
        check_count("inner_steps", inner_steps)
        sparsity = sparsity_for(top_k, value_bits)
        _refuse_conflicts(
            inner_steps=inner_steps is not _INNER_STEPS,
            overlap=bool(overlap),
            fragments=fragments is not None,
            delay=delay is not None,
            round_seconds=round_seconds is not None,
            quantize=bool(quantization_for(quantize, False)),
            between_sites=bool(between_sites),
            error_feedback=bool(error_feedback),
            top_k=bool(sparsity),
        )
        encoding = sparsity or quantization_for(quantize, between_sites)
        if error_feedback and not encoding:
            raise ferrule.InvalidArgument("`error_feedback` needs a codec in `quantize`")
        if grace_seconds is not None and round_seconds is None:
            raise ferrule.InvalidArgument("`grace_seconds` needs `round_seconds`")
        if sparsity and outer_lr is _OUTER_LR:
            outer_lr = _sparse_outer_lr(sparsity["top_k"] or 1)
        if sparsity and outer_momentum is _OUTER_MOMENTUM:
            outer_momentum = 0

        kind: Callable[..., Rounds] = Overlapped if overlap else Rounds
        timing: dict[str, Any] = {"inner_steps": int(inner_steps)}
        if round_seconds is not None:
            round_s = _seconds("round_seconds", round_seconds)
            grace = round_s / 10 if grace_seconds is None else grace_seconds
            kind, timing = Timed, {"round_s": round_s, "grace_s": _seconds("grace_seconds", grace)}
        elif fragments is not None or delay is not None:
            fragments = 1 if fragments is None else fragments
            kind, timing["delay"] = Streaming, _delay_for(inner_steps, fragments, delay)
        needs = Needs(
            fragments=fragments or 1,
            momentum=not sparsity or outer_momentum != 0,
            residual=bool(sparsity or error_feedback),
            float32_change=bool(encoding),
            pending_change=kind is Overlapped,
            common_rounds=kind in (Rounds, Overlapped),
        )
        rates = {"outer_lr": float(outer_lr), "outer_momentum": float(outer_momentum)}
        settings = {"overlap": bool(overlap), "fragments": fragments}
        settings |= {"error_feedback": needs.residual}
        listed = (timing | rates | settings | dict(encoding)).items()
        method = f"DiLoCo({', '.join(f'{key}={value!r}' for key, value in listed)})"
        training = TrainingState(model, optimizer, scheduler, scaler, method)
        training.takes_inner_state = bool(fetch_inner_state)
        self._outer = training.outer = Outer(
            training.trained, float(outer_lr), float(outer_momentum), needs
        )
        make = functools.partial(kind, outer=training.outer, encoding=encoding, **timing)
        super().__init__(
            training, make, master, site_group, resume, may_found, background_join, options
        )

    def close(self, timeout: Seconds | None = None, *, hand_in: bool = False) -> None:
        """Leaves the run, and ends with the outer weights in the model. All shards call it.

        With `hand_in`, it first waits for the members to end their round, so that this peer's
        unfinished one counts in the mean. It gives up what it waits for after `timeout`.
        """
        rounds, left_s = self._run.method, seconds_to_close(timeout)
        if hand_in and self._is_open and isinstance(rounds, Rounds):
            rounds.check_hand_in()
            with self._at_work(), self._membership.aborting_after(left_s) as seconds_left:
                try:
                    rounds.hand_in()
                except Evicted as cause:
                    _log.warning("leaving without handing the round in, after %s", cause)
                    self._outer.begin_round()
                    return self._abort()
            left_s = seconds_left()
        super().close(left_s)
