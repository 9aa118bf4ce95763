"""The learning-rate schedulers of an optimiser."""

import gc
import inspect
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ferrule.torch._inner import Inner
from ferrule.torch._parcel import Packed, Unpacked

_log = logging.getLogger("ferrule")


def _needs_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _with_subclasses(child))]


class Schedules:
    """The optimiser's settings, the scheduler that the wrapper was `given`, and the loop's own."""

    def __init__(self, inner: Inner, given: Any) -> None:
        self.given = given
        self._inner = inner
        self._named = {} if given is None else {"given": given}
        # Only the loop can step one that needs a metric, such as `ReduceLROnPlateau`.
        self._drives = given is not None and not _needs_argument(given.step)
        self.position = 0  # The steps of the run for which it has stepped the one it was given.
        self._for_the_loop: dict[str, bytes] = {}
        self._left_at, self._has_warned = math.nan, False

    def step(self) -> None:
        if not self._drives:
            return
        if getattr(self.given, "last_epoch", None) == self._left_at + 1 and not self._has_warned:
            _log.warning("the loop steps the `scheduler` too, so the schedule runs twice as fast")
            self._has_warned = True
        # A skipped update is no mistake in the order of calls, which the scheduler warns of.
        vars(self._inner.optimizer)["_opt_called"] = True
        self.given.step()
        self.position += 1
        self._left_at = getattr(self.given, "last_epoch", math.nan)

    def advance_to(self, position: int) -> None:
        """A round may run past the end of the schedule, where `OneCycleLR` would raise."""
        last = getattr(self.given, "total_steps", math.inf) - 1
        while self._drives and self.position < position:
            if getattr(self.given, "last_epoch", 0) >= last:
                break
            self.step()

    def describe(self, with_the_loops: bool) -> dict[str, bytes]:
        schedulers = self._named | (self._of_the_loop() if with_the_loops else {})
        states = {name: each.state_dict() for name, each in schedulers.items()}
        states |= {"settings": self._inner.settings(), "position": self.position}
        return {name: Packed(state, by_value=True).text() for name, state in states.items()}

    def load(self, texts: dict[str, bytes]) -> None:
        """The loop may not have made its schedulers yet, so they wait for `catch_up`."""
        self._load(texts, self._named)
        self._left_at = math.nan
        self.position = Unpacked(texts["position"], None).state
        self._for_the_loop = texts if texts.keys() - {"given", "settings", "position"} else {}

    def catch_up(self) -> None:
        texts, self._for_the_loop = self._for_the_loop, {}
        if texts and (schedulers := self._of_the_loop()):
            self._load(texts, schedulers)

    def forget(self) -> None:
        self._for_the_loop, self._left_at = {}, math.nan

    def _load(self, texts: dict[str, bytes], schedulers: dict[str, Any]) -> None:
        for name in schedulers.keys() & texts.keys():
            own = schedulers[name].state_dict()
            schedulers[name].load_state_dict(Unpacked(texts[name], own).state)
        self._inner.load_settings(Unpacked(texts["settings"], self._inner.settings()).state)

    def _of_the_loop(self) -> dict[str, LRScheduler]:
        """By names that are the same on every peer.

        Frameworks make them after the wrapper, and PyTorch keeps no list of an optimiser's
        schedulers, so this asks the garbage collector, which is slow and is done only when a peer
        joins. `gc.get_objects` would be simpler, but it breaks tuples that other threads are
        building.
        """
        groups = self._inner.optimizer.param_groups
        found = [
            each
            for each in gc.get_referrers(*_with_subclasses(LRScheduler))
            if issubclass(type(each), LRScheduler)
            and getattr(vars(each).get("optimizer"), "param_groups", None) is groups
        ]
        parts = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
        named: dict[str, LRScheduler] = {}
        for each in found:
            if id(each) not in parts and each is not self.given:
                twins = sum(type(other) is type(each) for other in named.values())
                named[f"{type(each).__name__} {twins}"] = each
        return named


def _places(groups: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], str, int | None]]:
    for group in groups:
        yield from ((group, key, None) for key in ("lr", "momentum", "weight_decay"))
        yield from ((group, "betas", index) for index in range(2))


class Rates:
    """The settings that schedules change, as numbers. One that a group lacks is NaN."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._has_warned = False

    def read(self) -> list[float]:
        rates = []
        for group, key, index in _places(self._optimizer.param_groups):
            value = group.get(key)
            if index is not None:
                value = value[index] if isinstance(value, tuple | list) and value[index:] else None
            is_number = isinstance(value, float | int) or getattr(value, "shape", 0) in ((), (1,))
            rates.append(float(value) if value is not None and is_number else math.nan)
        return rates

    def follow(self, own: list[float], run: list[float]) -> None:
        places = _places(self._optimizer.param_groups)
        for (group, key, index), ours, theirs in zip(places, own, run, strict=True):
            if ours == theirs or math.isnan(ours) or math.isnan(theirs):
                continue
            if not self._has_warned:
                _log.warning("this peer's %s is %g, so it uses the run's %g", key, ours, theirs)
                self._has_warned = True
            old = group[key] if index is None else group[key][index]
            new = old.fill_(theirs) if isinstance(old, Tensor) else theirs
            group[key] = (
                new if index is None else (*group[key][:index], new, *group[key][index + 1 :])
            )
