"""A site's place in the run. Shard `i` of each site is in group `i`, and the site acts as one.

A call has one outcome on all survivors of its group. So all sites that stay in every group count
the same votes, and take the same decision without talking to each other.
"""

import contextlib
import enum
import hashlib
import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import ferrule
from ferrule._options import milliseconds
from ferrule._progress import Display
from ferrule.torch._feeds import Feeds
from ferrule.torch._follower import Follower
from ferrule.torch._loop_communicator import LoopCommunicator
from ferrule.torch._site import Site, Tether

_log = logging.getLogger("ferrule")
# Timeouts, mismatches, dead links and failed joins in a row. A site on its way out can cause one
# or two, and more than this are a fault of the program or the network that a retry will not mend.
_MAX_FAULTS = 5
_PAUSE_S = 0.02
_VOTE_EVERY_S = 0.2

# Returns the peers that took part, and a number for the other shards.
Attempt = Callable[[ferrule.Communicator], tuple[tuple[ferrule.Peer, ...], int]]


class _Status(enum.IntEnum):
    """The worst of a site's counts."""

    DONE = 0
    AGAIN = 1
    FAULT = 2
    OUT = 3
    FATAL = 4


def _status_of(error: ferrule.Error) -> _Status:
    if isinstance(error, ferrule.PeerLost | ferrule.Interrupted):
        return _Status.AGAIN
    if isinstance(error, ferrule.Timeout | ferrule.Mismatch | ferrule.Unreachable):
        return _Status.FAULT
    if isinstance(error, ferrule.OutcomeUnknown | ferrule.Closed):
        return _Status.OUT
    return _Status.FATAL


def _digest_of_sites(peers: tuple[ferrule.Peer, ...]) -> int:
    sites = "\n".join(sorted(peer.site for peer in peers))
    return int.from_bytes(hashlib.sha256(sites.encode()).digest()[:7])


def _failure_of_site(error: ferrule.Error | None, votes: list[list[int]]) -> ferrule.Error:
    worst = max(range(len(votes)), key=lambda shard: votes[shard][0])
    return error or ferrule.Error(f"shard {worst} of this site failed; its own error says why")


class Evicted(Exception):
    """A shard is out of its group, so the whole site has left, and must join again."""


class SiteMembership:
    communicator: LoopCommunicator

    def __init__(self, master: str | None, site: Site, options: dict[str, Any]) -> None:
        self.site = site
        self._master, self._options = master, options
        self.patience_s = milliseconds("peer_timeout", options.get("peer_timeout", 10)) / 1000
        self._timeout_s = milliseconds("call_timeout", options.get("call_timeout", 1800)) / 1000
        given = options.get("join_timeout")
        self.join_timeout_s = milliseconds("join_timeout", 1800 if given is None else given) / 1000
        self._tether: Tether | None = None
        self.feeds = Feeds(master, self._group(), options)
        self._broken = threading.Event()
        self._joins_in_vain = 0
        self._has_been_in = False

    def _group(self) -> str:
        name, shard = self._options.get("group"), self.site.shard
        if self.site.shards == 1:
            return "0" if name is None else str(name)
        return f"{name}/{shard}" if "group" in self._options else str(shard)

    def join_after(self, follower: Follower) -> None:
        """Waits until every shard has fetched what it can, for `join_timeout` at most."""
        with Display("the run", "caught up with the run", "the run's state") as display:
            self._await_follower(follower, display)
        # The members may let a peer that has replayed wait for one more round.
        self.join(join_timeout=self.join_timeout_s * (2 if follower.replay else 1))

    def _await_follower(self, follower: Follower, display: Display) -> None:
        timeout_s = self.join_timeout_s
        deadline = time.monotonic() + timeout_s
        while True:
            is_ready, error = follower.is_ready(_VOTE_EVERY_S), follower.failure
            if not is_ready and time.monotonic() >= deadline:
                error = ferrule.Timeout(
                    f"join: this peer has not caught up with the run within {timeout_s:g} s; "
                    "raise `join_timeout`"
                )
            votes = self.site.vote(error is not None, is_ready)
            if any(has_failed for has_failed, _ in votes):
                raise error or _failure_of_site(None, votes)
            if all(is_ready for _, is_ready in votes):
                return
            display.show(follower.progress())

    def join(self, **overrides: Any) -> None:
        while True:
            self.abort()
            self._joins_in_vain += 1
            nonce = self.site.vote(secrets.randbits(62))[0][0]
            status, error = _Status.DONE, None
            try:
                self._join_as(nonce, self._options | overrides)
            except ferrule.Error as failure:
                is_out = isinstance(failure, ferrule.OutcomeUnknown | ferrule.PeerLost)
                status, error = _Status.OUT if is_out else _Status.FATAL, failure
                if self._is_turned_away(failure):
                    status = _Status.FATAL
                self.abort()
            # The members wait for this shard now. If its siblings were not admitted with it, all of
            # them start over.
            impatience = threading.Timer(self.patience_s, self._cut_tether)
            impatience.start()
            try:
                votes = self.site.vote(
                    _Status.OUT if self._broken.is_set() and not error else status
                )
            finally:
                impatience.cancel()
                impatience.join()
            [worst] = max(votes)
            if worst == _Status.DONE:
                # By now a master has been there, so its successor is worth waiting for.
                patience = self._options.get("master_timeout") or 300
                self._options = self._options | {"connect_timeout": patience}
                return
            if worst == _Status.FATAL or self._joins_in_vain > _MAX_FAULTS:
                raise _failure_of_site(error, votes)
            self.abort()
            time.sleep(random.Random(nonce).random())  # Sites that founded crosswise part ways.

    def _is_turned_away(self, failure: ferrule.Error) -> bool:
        """A newcomer that the master has evicted gives up, since each try holds the members up."""
        is_own_doing = self._broken.is_set()
        return isinstance(failure, ferrule.OutcomeUnknown) and not (
            self._has_been_in or is_own_doing
        )

    def _join_as(self, nonce: int, options: dict[str, Any]) -> None:
        self._broken.clear()
        if self.site.shards > 1:
            self._tether = Tether(self._master, f"site {nonce:x}", self.site, options, self._break)
            # The tag tells the same site in all groups. The topology goes by the label before it.
            options["site"] = f"{str(options.get('site') or '').strip()}#{nonce:016x}"
            options["group"] = self._group()
            options.setdefault("rank_key", nonce)
        self.communicator = LoopCommunicator.join(self._master, stop=self._broken, **options)

    def _break(self) -> None:
        self._broken.set()
        if hasattr(self, "communicator"):
            self.communicator.abort()

    def _cut_tether(self) -> None:
        if self._tether is not None:
            self._tether.cut()

    def agree(self, attempt: Attempt) -> list[int]:
        """Repeats it until it succeeds in every group with the same sites. Returns the numbers."""
        deadline, faults = None, 0
        while True:
            status, error, digest, number = _Status.DONE, None, 0, 0
            try:
                peers, number = attempt(self.communicator)
                digest = _digest_of_sites(peers) if self.site.shards > 1 else 0
            except ferrule.Error as failure:
                status, error = _status_of(failure), failure
                if self._is_turned_away(failure):
                    status = _Status.FATAL
                _log.info("%s", failure)
                if status >= _Status.OUT:
                    self.abort()  # The siblings may be waiting for peers that wait for this one.
            votes = self.site.vote(status, digest, number)
            worst = max(vote[0] for vote in votes)
            if worst == _Status.DONE and all(vote[1] == digest for vote in votes):
                self._joins_in_vain, self._has_been_in = 0, True
                return [vote[2] for vote in votes]
            faults += worst == _Status.FAULT
            if worst == _Status.OUT and self._joins_in_vain <= _MAX_FAULTS:
                raise Evicted(str(_failure_of_site(error, votes)))
            if worst >= _Status.OUT or faults > _MAX_FAULTS:
                raise _failure_of_site(error, votes)
            if worst == _Status.DONE:  # A site is half gone.
                deadline = deadline or time.monotonic() + self._timeout_s
                if time.monotonic() > deadline:
                    raise ferrule.Timeout("the groups of this site's shards still have other sites")
                time.sleep(_PAUSE_S)

    def conclude(
        self, wait: Callable[[ferrule.Communicator], tuple[ferrule.Peer, ...]]
    ) -> tuple[ferrule.Peer, ...]:
        """Like `agree`, for the last call before leaving, which is not repeated.

        Returns nobody if the shards differ, or if a change of members has cost one the result.
        """
        peers: tuple[ferrule.Peer, ...] = ()
        error = None
        try:
            peers = wait(self.communicator)
        except ferrule.Error as failure:
            error = failure
        status = _status_of(error) if error else _Status.DONE
        votes = self.site.vote(status, _digest_of_sites(peers))
        if any(vote[0] in (_Status.FAULT, _Status.FATAL) for vote in votes):
            raise _failure_of_site(error, votes)
        if any(vote[0] for vote in votes):
            cause = _failure_of_site(error, votes)
            _log.warning("leaving without the last outer step, after %s", cause)
            return ()
        return peers if all(vote == votes[0] for vote in votes) else ()

    @contextlib.contextmanager
    def aborting_after(self, timeout_s: float) -> Iterator[Callable[[], float]]:
        """Yields a function that gives the seconds that are left."""
        deadline = time.monotonic() + timeout_s
        timer = threading.Timer(min(timeout_s, threading.TIMEOUT_MAX), self.abort)
        timer.start()
        try:
            yield lambda: max(deadline - time.monotonic(), 0)
        finally:
            timer.cancel()
            timer.join()

    def close(self) -> None:
        self.communicator.close()
        self.site.vote(_Status.DONE)  # Or the tether would abort a sibling that is still closing.
        self._cut_tether()

    def abort(self) -> None:
        self._cut_tether()
        self._break()
