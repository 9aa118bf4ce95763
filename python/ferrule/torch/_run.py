"""A peer's part in a run, whatever its method: entering, admitting, syncing and committing.

A *follower* is a joiner that has replayed DiLoCo's means in the background. If it were admitted
after a mean, as others are, the members would wait while it fetches that one. So they admit it just
before the next, as a *guest*:

1. A follower asks to come in once it is level. If the members find that out with a mean, it has
   the next round in which to fetch that one.
2. At the end of the round they admit it, and it takes part in their mean with no work.
3. At the start of their next step they sync with it, as with any newcomer, and find it level.

A guest is still in its constructor. If the members' loop makes a call between 2 and 3, it therefore
leaves and joins again, and such a loop admits no guests from then on.
"""

import abc
import contextlib
import logging
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

import ferrule
from ferrule.torch._background import Background
from ferrule.torch._gradients import Gradients
from ferrule.torch._lifecycle import Phase
from ferrule.torch._loop_communicator import own_calls
from ferrule.torch._membership import Evicted, SiteMembership
from ferrule.torch._outer import Outer
from ferrule.torch._parcel import from_bytes, to_bytes
from ferrule.torch._roles import Cue, Position, Roles
from ferrule.torch._sync import Sync, agree_on_roles, broadcast_text, wait_for_all
from ferrule.torch._training_state import TrainingState

_log = logging.getLogger("ferrule")

# Starts the calls of an update. The last one's report names its contributors.
Begin = Callable[[ferrule.Communicator], list[ferrule.Pending]]


class Method(abc.ABC):
    """How the peers of a run train together. The optimiser and the run call it at these points."""

    counts_each_step = True
    has_guests_in_mean = False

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

    def attend_mean(self, twin: Outer, steps: int) -> None:
        """For a guest. It takes the members' next outer step on `twin`, and adds no work to it."""
        raise NotImplementedError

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
        self,
        training: TrainingState,
        membership: SiteMembership,
        may_found: bool | None,
        may_follow: bool,
    ) -> None:
        self.training, self.membership, self._may_found = training, membership, may_found
        self.contributors: tuple[ferrule.Peer, ...] = ()
        self.has_stepped = self.someone_waits = self.has_ignored_a_state = False
        self.is_newcomer = False  # It has entered a run that was live.
        self.follower_waits = self.has_guests = False
        self._guests_have_left = self.has_loop_calls = False
        self.background = Background(training, membership, may_follow)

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
        self.background.close()

    def enter(self) -> Sync:
        while True:
            self.someone_waits = self.follower_waits = self.has_guests = False
            self.training.lifecycle.start_over()
            self.background.join()
            group = self.membership.communicator
            group.tell_of_loop_calls(self._before_loop_call, self._send_guests_away)
            try:
                sync = self.sync()
            except Evicted as cause:
                _log.warning("joining the run again, after %s", cause)
                continue
            self.background.after_entry()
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
        """Those that wait, or the guests, become members."""
        if self.someone_waits:
            self._admit_peers()
        elif not self.has_guests:
            return
        self.sync()
        self.method.after_entry()

    def poll_for_followers(self, sync: Sync) -> None:
        """One that has asked during this round need not wait for the end of the next."""
        if self.background.may_sponsor and not self.follower_waits:
            if any(vote[0] for vote in self.membership.site.vote(sync.roles.has_sponsor)):
                self.commit(lambda _: [])

    def admit_guests(self) -> None:
        """The method's next calls are those of one mean, and then `admit`."""
        if self.follower_waits:
            group = self.membership.communicator
            members = group.members
            self._admit_peers()
            self._meet(Cue.MEAN)
            group.guests = frozenset(group.members).difference(members)

    def _admit_peers(self) -> None:
        self.someone_waits = self.follower_waits = False
        # It cannot be repeated, since a newcomer's first call is the one in `_meet`. That call
        # meets whatever has gone wrong here.
        with contextlib.suppress(ferrule.Error):
            self.membership.communicator.admit_peers()

    def _before_loop_call(self) -> None:
        self.method.before_loop_call()
        self._send_guests_away()

    def _send_guests_away(self) -> None:
        """The other shards may make no such call, so this takes no vote."""
        self.has_loop_calls = True
        if not self.has_guests or self._guests_have_left:
            return
        self._guests_have_left, group = True, self.membership.communicator
        with own_calls():
            while True:
                with contextlib.suppress(ferrule.PeerLost, ferrule.Interrupted, ferrule.Timeout):
                    self._agree_on_roles(group, Cue.LOOP_CALL)
                    group.barrier(on_peer_loss="retry")  # It ends when the guests have gone.
                    return

    def _agree_on_roles(self, group: ferrule.Communicator, cue: Cue) -> Roles:
        training, follower = self.training, self.background.follower

        def position() -> Position:
            return Position(
                training.lifecycle.phase,
                training.progress,
                may_found=self._may_found is None or bool(self._may_found),
                is_in_step=self.has_stepped,
                wants_inner_state=training.takes_inner_state,
                cue=cue,
                history=training.history,
                inner_history=follower.inner_history,
                **self.background.mark()._asdict(),
            )

        if self.has_guests and training.lifecycle.phase < Phase.ADMITTED:
            # The members are between two steps, for as long as they like. A call that timed out
            # would have them evicted, so it is the guest that gives up.
            with self.membership.aborting_after(self.membership.join_timeout_s):
                roles = agree_on_roles(group, training, position, math.inf)
        else:
            roles = agree_on_roles(group, training, position)
        follower.stop()
        return roles

    def _meet(self, cue: Cue) -> tuple[list[int], Sync | None]:
        """Returns the step that each shard has heard, and the sync unless a mean comes first."""
        training = self.training
        latest: list[Sync] = []

        def attempt(group: ferrule.Communicator) -> tuple[tuple[ferrule.Peer, ...], int]:
            latest.clear()
            roles = self._agree_on_roles(group, cue)
            if roles.cue == Cue.LOOP_CALL:
                raise ferrule.Closed("the members' loop has made a call that it had no part in")
            if roles.cue == Cue.MEAN:  # Its calls would not match those of another model.
                text = broadcast_text(group, roles.describer, to_bytes(training.outline()))
                training.check_outline(from_bytes(text))
                return group.barrier().contributors, roles.steps
            sync = Sync(group, training, roles, self.background.follower)
            sync.transfer()
            latest.append(sync)
            return sync.members, roles.steps

        steps = self.membership.agree(attempt)
        self.has_guests, self._guests_have_left = not latest, False
        self.membership.communicator.guests = frozenset()
        return steps, latest[0] if latest else None

    def sync(self) -> Sync:
        training = self.training
        steps, sync = self._meet(Cue.SYNC)
        while sync is None:  # This peer is a guest.
            assert training.outer is not None
            replay = self.background.follower.replay
            self.method.attend_mean(replay.outer if replay else training.outer.twin(), steps[0])
            steps, sync = self._meet(Cue.SYNC)
        if len(set(steps)) > 1:
            raise ferrule.NoState(
                f"the shards of this site are at steps {steps}; load a checkpoint"
            )
        if steps[0] < training.steps:
            _log.warning(
                "the run is at step %d, so this peer drops its step %d", steps[0], training.steps
            )
        sync.install(self.method.when_safe)
        if self.has_stepped:
            training.schedules.catch_up()
        self.background.after_sync()
        self.method.after_sync(sync)
        return sync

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

        waits = min(self.membership.agree(attempt)) > 0
        self.follower_waits = waits and (self.has_guests or self._expects_a_follower())
        self.someone_waits = waits and not self.follower_waits
        return contributors

    def _expects_a_follower(self) -> bool:
        """Whether some member keeps a log of means, and the run can put an admission off."""
        if self.training.outer is None or not self.background.may_sponsor:
            return False
        has_log, is_in_the_way = 1, 2
        own = has_log * (self.background.mark().log != 0)
        own |= is_in_the_way * (self.has_loop_calls and self.method.has_guests_in_mean)

        def attempt(group: ferrule.Communicator) -> tuple[tuple[ferrule.Peer, ...], int]:
            report = group.all_reduce(flags := np.array([own], np.uint8), "bit_or")
            return report.contributors, int(flags[0])

        return max(self.membership.agree(attempt)) == has_log

    def is_finite(self, values: Tensor, is_sound: bool = True) -> bool:
        """And sound, on every shard of the site."""
        own = values.numel() == 0 or all(bound.isfinite() for bound in values.aminmax())
        return all(vote[0] for vote in self.membership.site.vote(own and is_sound))
