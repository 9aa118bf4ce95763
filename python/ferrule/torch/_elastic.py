"""What the elastic optimisers share: joining, admitting, syncing, and coming back when evicted."""

import abc
import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

import ferrule
from ferrule.torch._membership import Evicted, Membership
from ferrule.torch._replica import Replica, Standing
from ferrule.torch._site import Site

_log = logging.getLogger("ferrule")


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ferrule.InvalidArgument(f"`{name}` is {value!r}, and not a whole number from 1 up")


def _site_of(replica: Replica, group: dist.ProcessGroup | None) -> Site:
    parameters = list(replica.trained.values())
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import.
    if group is None and fsdp and fsdp.FullyShardedDataParallel.fsdp_modules(replica.model):
        raise ferrule.InvalidArgument("a model under FullyShardedDataParallel needs `site_group`")
    meshes = [each.device_mesh for each in parameters if hasattr(each, "device_mesh")]
    if group is None and meshes:
        if any(mesh.ndim != 1 or mesh != meshes[0] for mesh in meshes):
            raise ferrule.InvalidArgument(
                "the model is on more than one flat mesh; pass `site_group`"
            )
        group = meshes[0].get_group()
    return Site(group, parameters[0].device)


class Elastic(abc.ABC):
    _shares_optimizer: bool

    contributors: tuple[ferrule.Peer, ...] = ()
    """Whose work is in the last update. Empty if it was skipped, or this peer missed it."""

    def __init__(
        self,
        replica: Replica,
        master: str | None,
        site_group: dist.ProcessGroup | None,
        resume: dict[str, Any] | None,
        options: ferrule.JoinOptions,
    ) -> None:
        self._replica = replica
        self._is_open = True
        if resume is not None:
            self._resume(resume)
        site = _site_of(replica, site_group)
        replica.method += f", in sites of {site.shards}"
        self._membership = Membership(master, site, dict(options))
        with self._aborting_on_failure():
            self._enter()

    @abc.abstractmethod
    def _shared(self) -> dict[str, Tensor]:
        """The tensors that all members keep identical, beside the optimiser's."""

    @abc.abstractmethod
    def _after_sync(self) -> None:
        """Members and newcomers go on alike from here."""

    @abc.abstractmethod
    def _step(self) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None: ...

    @property
    def steps(self) -> int:
        """Of the run, so it jumps when this peer joins. Pick the next batch by it."""
        return self._replica.steps

    @property
    def communicator(self) -> ferrule.Communicator:
        """Of this shard's group, to look at. It is replaced after an eviction."""
        return self._membership.communicator

    def step(self) -> None:
        """In place of the optimiser's and the scheduler's `step`."""
        if not self._is_open:
            raise ferrule.Closed("this optimiser has left the run")
        with self._aborting_on_failure():
            self._replica.check_unchanged()
            try:
                self._step()
            except Evicted as cause:
                _log.warning("joining the run again, after %s", cause)
                self.contributors = ()
                self._enter()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._replica.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """For `resume`. Save it beside those of the model, the optimiser and the scheduler."""
        return {"steps": self.steps}

    def _resume(self, saved: dict[str, Any]) -> None:
        if saved.keys() != self.state_dict().keys():
            raise ferrule.InvalidArgument(f"`resume` is no `state_dict` of {type(self).__name__}")
        self._replica.steps = int(saved["steps"])

    def close(self) -> None:
        """Leaves the run, which goes on if other peers remain. All shards of a site call it."""
        if not self._is_open:
            return
        with self._aborting_on_failure():
            try:
                self._finish()
            except Evicted as cause:
                raise ferrule.OutcomeUnknown(str(cause)) from None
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

    def _enter(self) -> None:
        while True:
            self._replica.standing = min(self._replica.standing, Standing.FRESH)
            self._membership.join()
            try:
                return self._sync()
            except Evicted as cause:
                _log.warning("joining the run again, after %s", cause)

    def _sync(self) -> None:
        replica, before = self._replica, self.steps
        steps = self._membership.agree(
            lambda group: (
                replica.sync(group, self._shared(), self._shares_optimizer),
                replica.steps,
            )
        )
        if len(set(steps)) > 1:
            raise ferrule.NoState(
                f"the shards of this site are at steps {steps}; load a checkpoint"
            )
        if self.steps < before:
            _log.warning(
                "the run is at step %d, so this peer drops its step %d", self.steps, before
            )
        replica.standing = Standing.MEMBER
        self._after_sync()

    def _commit(self, begin: Callable[[ferrule.Communicator], ferrule.Pending]) -> bool:
        """Sees a call through on all shards, and returns whether a whole site waits to come in."""

        def attempt(group: ferrule.Communicator) -> tuple[tuple[ferrule.Peer, ...], int]:
            call = begin(group)
            poll = group.start.count_waiting()
            try:
                self.contributors = call.wait().contributors
            finally:
                waiting = poll.wait().waiting
            return self.contributors, waiting

        return min(self._membership.agree(attempt)) > 0

    def _admit(self) -> None:
        # It cannot be repeated, since a newcomer's first call is the sync. That call meets whatever
        # has gone wrong here.
        with contextlib.suppress(ferrule.Error):
            self.communicator.admit_peers()

    def _is_finite(self, values: Tensor) -> bool:
        """On every shard of the site."""
        own = values.numel() == 0 or all(bound.isfinite() for bound in values.aminmax())
        return all(vote[0] for vote in self._membership.site.vote(own))

    def _count_step(self) -> None:
        if self._replica.scheduler is not None:
            self._replica.scheduler.step()
        self._replica.steps += 1
