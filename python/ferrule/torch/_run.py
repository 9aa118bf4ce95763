"""A peer's part in a run, whatever its method: entering, admitting, syncing and committing."""

import abc
import contextlib
import logging
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import ferrule
from ferrule.torch._gradients import Gradients
from ferrule.torch._lifecycle import Phase
from ferrule.torch._loop_communicator import own_calls
from ferrule.torch._membership import Evicted, SiteMembership
from ferrule.torch._sync import Sync, agree_on_roles, wait_for_all
from ferrule.torch._training_state import TrainingState

_log = logging.getLogger("ferrule")

# Starts the calls of an update. The last one's report names its contributors.
Begin = Callable[[ferrule.Communicator], list[ferrule.Pending]]


class Method(abc.ABC):
    """How the peers of a run train together. The optimiser and the run call it at these points."""

    counts_each_step = True

    def __init__(self, run: "Run") -> None:
        self._run, self._training = run, run.training

    @abc.abstractmethod
    def update(self, gradients: Gradients) -> None:
        """Makes one step, but for counting it. After an eviction it is called again."""

    @abc.abstractmethod
    def after_entry(self) -> None:
        """Peers have founded the group, or have come into it."""

    @abc.abstractmethod
    def before_first_step(self, gradients: Gradients) -> None:
        """The program may have changed the model since the constructor returned."""

    def count_step(self) -> None:
        self._training.schedules.step()
        self._training.steps += 1

    def when_safe(self, write: Callable[[], None]) -> None:
        """For a write to the model, which the loop must not be using."""
        write()

    def after_sync(self, sync: Sync) -> None:  # noqa: B027
        """The run's state has been installed."""

    def before_loop_call(self) -> None:  # noqa: B027
        """The program is about to make a collective call of its own."""

    def saving(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def loading(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def finish(self, timeout_s: float) -> None:  # noqa: B027
        """Ends what is in flight."""

    def release(self) -> None:  # noqa: B027
        """Takes back its hooks and timers. It may be called twice."""


class Run:
    method: Method

    def __init__(
        self, training: TrainingState, membership: SiteMembership, may_found: bool | None
    ) -> None:
        self.training, self.membership, self._may_found = training, membership, may_found
        self.contributors: tuple[ferrule.Peer, ...] = ()
        self.has_stepped = self.someone_waits = self.has_ignored_a_state = False
        self.is_newcomer = False  # It has entered a run that was live.

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """Goes around all that the wrapper does. A failure takes the peer out of the run."""
        try:
            with torch.no_grad(), own_calls():
                yield
        except BaseException:
            self.membership.abort()
            raise

    def abort(self) -> None:
        self.method.release()
        self.membership.abort()

    def enter(self) -> Sync:
        self.someone_waits = False
        while True:
            self.training.lifecycle.start_over()
            self.membership.join()
            self.membership.communicator.tell_of_loop_calls(self.method.before_loop_call)
            try:
                sync = self.sync()
            except Evicted as cause:
                _log.warning("joining the run again, after %s", cause)
                continue
            self.is_newcomer = self.training.lifecycle.phase == Phase.ADMITTED
            self.method.after_entry()
            if sync.roles.is_founding:
                _log.log(
                    logging.INFO if self._may_found else logging.WARNING,
                    "found no run to join, and founded one at step %d with %s",
                    self.training.steps,
                    ", ".join(peer.name for peer in sync.members),
                )
            return sync

    def admit(self) -> None:
        if not self.someone_waits:
            return
        self.someone_waits = False
        # It cannot be repeated, since a newcomer's first call is the sync. That call meets whatever
        # has gone wrong here.
        with contextlib.suppress(ferrule.Error):
            self.membership.communicator.admit_peers()
        self.sync()
        self.method.after_entry()

    def sync(self) -> Sync:
        training, may_found = self.training, self._may_found is None or bool(self._may_found)
        latest: list[Sync] = []

        def attempt(group: ferrule.Communicator) -> tuple[tuple[ferrule.Peer, ...], int]:
            latest.clear()
            roles = agree_on_roles(group, training, may_found, is_in_step=self.has_stepped)
            sync = Sync(group, training, roles)
            sync.transfer()
            latest.append(sync)
            return sync.members, roles.steps

        steps = self.membership.agree(attempt)
        if len(set(steps)) > 1:
            raise ferrule.NoState(
                f"the shards of this site are at steps {steps}; load a checkpoint"
            )
        if steps[0] < training.steps:
            _log.warning(
                "the run is at step %d, so this peer drops its step %d", steps[0], training.steps
            )
        latest[0].install(self.method.when_safe)
        if self.has_stepped:
            training.schedules.catch_up()
        self.method.after_sync(latest[0])
        return latest[0]

    def commit(self, begin: Begin, poll: ferrule.Pending | None = None) -> tuple[ferrule.Peer, ...]:
        """Sees calls through on all shards, and notes whether a whole site waits to come in.

        `poll` is a `count_waiting` that has been started already.
        """
        contributors: tuple[ferrule.Peer, ...] = ()

        def attempt(group: ferrule.Communicator) -> tuple[tuple[ferrule.Peer, ...], int]:
            nonlocal contributors, poll
            started, poll = poll, None
            *reports, counted = wait_for_all(
                [*begin(group), started or group.start.count_waiting()]
            )
            contributors = reports[-1].contributors if reports else ()
            return contributors, counted.waiting

        self.someone_waits = min(self.membership.agree(attempt)) > 0
        return contributors

    def is_finite(self, values: Tensor, is_sound: bool = True) -> bool:
        """And sound, on every shard of the site."""
        own = values.numel() == 0 or all(bound.isfinite() for bound in values.aminmax())
        return all(vote[0] for vote in self.membership.site.vote(own and is_sound))
