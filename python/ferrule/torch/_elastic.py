"""What the elastic optimisers share: joining, admitting, syncing, and coming back when evicted."""

import abc
import contextlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor

import ferrule
from ferrule._options import Seconds, milliseconds
from ferrule.torch import _checkpoint
from ferrule.torch._gradients import Gradients, unscale
from ferrule.torch._lifecycle import Phase
from ferrule.torch._membership import Evicted, SiteMembership
from ferrule.torch._site import Site
from ferrule.torch._sync import Sync, agree_on_roles, wait_for_all
from ferrule.torch._training_state import TrainingState

_log = logging.getLogger("ferrule")

# Starts the calls of an update. The last one's report names its contributors.
Begin = Callable[[ferrule.Communicator], list[ferrule.Pending]]


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ferrule.InvalidArgument(f"`{name}` is {value!r}, and not a whole number from 1 up")


def _site_of(training: TrainingState, group: dist.ProcessGroup | None) -> Site:
    parameters = list(training.trained.values())
    if group is None and training.model.is_under_first_fsdp:
        raise ferrule.InvalidArgument("a model under FullyShardedDataParallel needs `site_group`")
    meshes = [each.device_mesh for each in parameters if hasattr(each, "device_mesh")]
    if group is None and meshes:
        if any(mesh.ndim != 1 or mesh != meshes[0] for mesh in meshes):
            raise ferrule.InvalidArgument(
                "the model is on more than one flat mesh; pass `site_group`"
            )
        group = meshes[0].get_group()
    return Site(group, parameters[0].device)


def _of_inner(name: str) -> Any:
    return property(
        lambda self: getattr(self._training.inner.optimizer, name),
        lambda self, value: setattr(self._training.inner.optimizer, name, value),
    )


class Elastic(torch.optim.Optimizer, abc.ABC):
    """Its groups, state, hooks and other attributes are those of the optimiser that it wraps."""

    param_groups = _of_inner("param_groups")
    state = _of_inner("state")
    defaults = _of_inner("defaults")

    def __init__(
        self,
        training: TrainingState,
        master: str | None,
        site_group: dist.ProcessGroup | None,
        resume: dict[str, Any] | None,
        may_found: bool | None,
        options: ferrule.JoinOptions,
    ) -> None:
        self._training, self._may_found = training, may_found
        self._contributors: tuple[ferrule.Peer, ...] = ()
        self._is_open, self._has_stepped, self._someone_waits = True, False, False
        self._has_ignored_a_state = False
        self._first_device = training.device
        site = _site_of(training, site_group)
        training.method += f", in sites of {site.shards}"
        self._membership = SiteMembership(master, site, dict(options))
        if resume is not None:
            with torch.no_grad():
                _checkpoint.load(training, resume, with_inner=training.inner.is_unused())
        with self._aborting_on_failure():
            interrupts_a_step = self._enter().roles.interrupts_a_step
        self._membership.communicator.set_alone(interrupts_a_step)

    @abc.abstractmethod
    def _update(self, gradients: Gradients) -> None:
        """Makes one step, but for counting it. After an eviction it is called again."""

    @abc.abstractmethod
    def _after_entry(self) -> None:
        """Peers have founded the group, or have come into it."""

    def _before_first_step(self, gradients: Gradients) -> None:
        """The program may have changed the model since the constructor returned."""

    def _after_step(self) -> None:
        """The step has been counted."""

    def _finish(self, timeout_s: float) -> None:
        """Ends what is in flight."""

    def __getattr__(self, name: str) -> Any:
        if "_training" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._training.inner.optimizer, name)
        if inspect.ismethod(value) and not name.startswith("_") and name not in ("train", "eval"):
            raise AttributeError(f"`{name}` would act on this peer alone, so it is not passed on")
        return value

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Otherwise a `GradScaler` would leave out `step` on the one peer that has overflowed.

        Only the scaler is told, since Lightning refuses to clip for an optimiser that says this.
        """
        return isinstance(sys._getframe(1).f_locals.get("self"), torch.amp.GradScaler)

    def __getstate__(self) -> NoReturn:
        raise TypeError("an elastic optimiser is a member of a run; save its `state_dict()`")

    @property
    def steps(self) -> int:
        """Of the run, so it jumps when this peer joins."""
        return self._training.steps

    @property
    def contributors(self) -> tuple[ferrule.Peer, ...]:
        """Whose work is in the last update. Empty if it was skipped, or this peer missed it."""
        return self._contributors

    @property
    def communicator(self) -> ferrule.Communicator:
        """Of this shard's group, for use between steps. It is replaced after an eviction."""
        return self._membership.communicator

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Admits who waits, and takes the place of the optimiser's and the scheduler's `step`."""
        if not self._is_open:
            raise ferrule.Closed("this optimiser has left the run")
        training = self._training
        with self._aborting_on_failure():
            training.inner.check_unchanged()
            gradients = Gradients(closure, unscale(self, training))
            if not self._has_stepped:
                self._take_up_the_loop(gradients)
            while True:
                try:
                    self._admit()
                    self._update(gradients)
                    break
                except Evicted as cause:
                    # The members admit this peer at the start of a step, so it finishes that one.
                    _log.warning("joining the run again, after %s", cause)
                    self._contributors = ()
                    gradients.are_stale |= self._enter().is_behind
                    gradients.start_over()
            training.schedules.step()
            training.steps += 1
            self._after_step()
        return gradients.losses[0] if gradients.losses else None

    def _take_up_the_loop(self, gradients: Gradients) -> None:
        training = self._training
        self._has_stepped = True
        self._membership.communicator.set_alone(False)
        training.schedules.catch_up()
        if training.device != self._first_device:  # Loading moves the state to the parameters.
            training.inner.load_state(training.inner.state())
        self._before_first_step(gradients)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._training.inner.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise ferrule.InvalidArgument(
            "a wrapped optimiser cannot take more parameters; list them all from the start, "
            "and turn `requires_grad` on when their time has come"
        )

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimiser's, and all else that a resume needs beside the model's."""
        return _checkpoint.save(self._training)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every member calls it at the same step. A peer that has just joined a run ignores it."""
        training = self._training
        if training.lifecycle.phase == Phase.ADMITTED and not self._has_stepped:
            if state_dict.get("steps") != self.steps:
                self._has_ignored_a_state = True
                _log.warning(
                    "the run is at step %d, so this peer ignores a saved state", self.steps
                )
        elif "steps" not in state_dict:  # It was saved by an optimiser that was not wrapped.
            training.inner.optimizer.load_state_dict(state_dict)
        else:
            before = self.steps
            with torch.no_grad():
                _checkpoint.load(training, state_dict, with_inner=True)
            if self.steps != before:
                training.schedules.forget()

    def close(self, timeout: Seconds | None = None) -> None:
        """Leaves the run, which goes on if other peers remain. All shards of a site call it.

        It waits only for a transfer that is under way, and gives that up after `timeout`.
        """
        timeout_s = milliseconds("timeout", float("inf") if timeout is None else timeout) / 1000
        if self._is_open:
            with self._aborting_on_failure():
                self._finish(timeout_s)
        self._leave()

    def _leave(self) -> None:
        """It leaves the model as it is."""
        if self._is_open:
            with self._aborting_on_failure():
                self._membership.close()
        self._is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abort()

    def _abort(self) -> None:
        self._is_open = False
        self._membership.abort()

    @contextlib.contextmanager
    def _aborting_on_failure(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except BaseException:
            self._abort()
            raise

    def _enter(self) -> Sync:
        self._someone_waits = False
        while True:
            self._training.lifecycle.start_over()
            self._membership.join()
            try:
                sync = self._sync()
            except Evicted as cause:
                _log.warning("joining the run again, after %s", cause)
                continue
            self._after_entry()
            if sync.roles.is_founding:
                _log.log(
                    logging.INFO if self._may_found else logging.WARNING,
                    "found no run to join, and founded one at step %d with %s",
                    self.steps,
                    ", ".join(peer.name for peer in sync.members),
                )
            return sync

    def _admit(self) -> None:
        if not self._someone_waits:
            return
        self._someone_waits = False
        # It cannot be repeated, since a newcomer's first call is the sync. That call meets whatever
        # has gone wrong here.
        with contextlib.suppress(ferrule.Error):
            self.communicator.admit_peers()
        self._sync()
        self._after_entry()

    def _sync(self) -> Sync:
        may_found = self._may_found is None or bool(self._may_found)
        latest: list[Sync] = []

        def attempt(group: ferrule.Communicator) -> tuple[tuple[ferrule.Peer, ...], int]:
            latest.clear()
            roles = agree_on_roles(group, self._training, may_found, is_in_step=self._has_stepped)
            sync = Sync(group, self._training, roles)
            sync.transfer()
            latest.append(sync)
            return sync.members, roles.steps

        steps = self._membership.agree(attempt)
        if len(set(steps)) > 1:
            raise ferrule.NoState(
                f"the shards of this site are at steps {steps}; load a checkpoint"
            )
        if steps[0] < self.steps:
            _log.warning(
                "the run is at step %d, so this peer drops its step %d", steps[0], self.steps
            )
        latest[0].install()
        if self._has_stepped:
            self._training.schedules.catch_up()
        return latest[0]

    def _commit(self, begin: Begin) -> tuple[ferrule.Peer, ...]:
        """Sees calls through on all shards, and notes whether a whole site waits to come in."""
        contributors: tuple[ferrule.Peer, ...] = ()

        def attempt(group: ferrule.Communicator) -> tuple[tuple[ferrule.Peer, ...], int]:
            nonlocal contributors
            *reports, poll = wait_for_all([*begin(group), group.start.count_waiting()])
            contributors = reports[-1].contributors if reports else ()
            return contributors, poll.waiting

        self._someone_waits = min(self._membership.agree(attempt)) > 0
        return contributors

    def _is_finite(self, values: Tensor, is_sound: bool = True) -> bool:
        """And sound, on every shard of the site."""
        own = values.numel() == 0 or all(bound.isfinite() for bound in values.aminmax())
        return all(vote[0] for vote in self._membership.site.vote(own and is_sound))
