"""Brings every member of a group to the best state among them.

1. All say where they stand. The first of the best is the root.
2. The root describes its model, its schedule and the state that members keep identical.
3. Each peer that is behind gets one member's own state, such as its buffers.
4. `Communicator.sync` moves the tensors that members keep identical.
5. Once the whole site has got that far, each of its shards installs what it has received.

A peer that has trained holds all that it receives aside until the last step. If the peers ahead of
it die first, the run can go on from its state.
"""

import collections
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

import ferrule
from ferrule.torch._parcel import Packed, Unpacked, from_bytes, to_bytes
from ferrule.torch._tensors import Transit
from ferrule.torch._training_state import Standing, TrainingState

_TAG = 2**31 - 1  # Away from those that a program's own messages have.
_MAX_IN_FLIGHT = 256  # A communicator allows only so many unfinished messages.
_LOSSES = (ferrule.PeerLost, ferrule.Interrupted, ferrule.Timeout, ferrule.Unreachable)


class _Claim(NamedTuple):
    standing: int
    progress: int
    may_found: int
    is_in_step: int


class Sync:
    """One attempt. The constructor makes the calls, and `install` ends it."""

    def __init__(
        self,
        group: ferrule.Communicator,
        training: TrainingState,
        may_found: bool,
        is_in_step: bool,
    ) -> None:
        self._group, self._training = group, training
        claims = self._gather(_Claim(training.standing, training.progress, may_found, is_in_step))
        own, best = claims[group.rank], max(claims, key=lambda claim: claim[:3])
        if best.standing == Standing.BROKEN:
            raise ferrule.NoState("the last peer with a whole model was lost; load a checkpoint")
        self.is_founding = best.standing == Standing.FRESH
        if self.is_founding and not any(claim.may_found for claim in claims):
            raise ferrule.NoState("there is no run to join, and `may_found` is False")
        self.steps = best.progress // 2
        self.interrupts_a_step = any(claim.is_in_step for claim in claims)

        def is_behind(claim: _Claim) -> bool:
            is_new = claim.standing < min(best.standing, Standing.ADMITTED)
            return is_new or claim.progress != best.progress

        root = claims.index(best)
        behind = [rank for rank, claim in enumerate(claims) if is_behind(claim)]
        self.is_behind, self.anyone_is_behind = group.rank in behind, bool(behind)
        self._joins_a_run = own.standing < Standing.ADMITTED <= best.standing
        # A new run starts from the root's model, with its buffers.
        is_new_run = self.is_founding and self.steps == 0
        takers = [rank for rank in range(group.size) if rank != root] if is_new_run else behind

        self._schedules: dict[str, bytes] | None = None
        self._shared: Unpacked | None = None
        self._own: tuple[Unpacked, Transit] | None = None
        tensors = training.shared_weights()
        if training.outer is None or self.is_founding or behind:
            tensors = tensors | self._describe(root)
        if takers:
            self._hand_over(takers, [rank for rank in range(group.size) if rank not in takers])
        lacks_some = self._shared is not None and self._shared.tensors.keys() - self._shared.reused
        can_win = own.standing == best.standing and group.rank not in takers and not lacks_some
        self._download(tensors, can_win)

    def _gather(self, own: _Claim) -> list[_Claim]:
        group, deal = self._group, self._training.deal
        rows = np.empty((group.size, len(own) + 2), np.int64)
        members = group.all_gather(np.array([*own, *deal.bounds()], np.int64), rows).contributors
        claims = [_Claim(*row) for row in rows[:, : len(own)].tolist()]
        # The place in a newcomer's checkpoint says nothing about a live run.
        is_of_run = [
            claim.standing >= Standing.ADMITTED or claim.is_in_step > 0 for claim in claims
        ]
        places = rows[is_of_run] if any(is_of_run) else rows
        deal.agree(places[:, len(own) :].tolist(), members, group.rank)
        return claims

    def _describe(self, root: int) -> dict[str, Any]:
        """Returns the tensors of the shared state."""
        group, training = self._group, self._training
        state = training.shared_state()
        if group.rank == root:
            packed = Packed(state)
            schedules = training.schedules.describe(with_the_loops=self.anyone_is_behind)
            text = bytearray(to_bytes((training.outline(), packed.text(), schedules)))
            group.broadcast(np.array([len(text)], np.int64), root)
            group.broadcast(text, root)
            return packed.tensors
        group.broadcast(length := np.zeros(1, np.int64), root)
        group.broadcast(text := bytearray(int(length[0])), root)
        outline, state_text, schedules = from_bytes(bytes(text))
        training.check_outline(outline)
        if self.is_behind or training.outer is None:
            self._schedules = schedules
        self._shared = Unpacked(state_text, state, training.allocate)
        return self._shared.tensors

    def _hand_over(self, takers: list[int], donors: list[int]) -> None:
        group = self._group
        donor_of = dict(zip(takers, itertools.cycle(donors)))
        failure: ferrule.Error | None = None
        try:
            if group.rank in donor_of:
                self._receive_own_state(donor_of[group.rank])
            elif served := [taker for taker in takers if donor_of[taker] == group.rank]:
                self._send_own_state(served)
        except _LOSSES as error:
            failure = error
        # Messages have no common outcome, so this gives them one.
        group.all_reduce(has_failed := np.array([failure is not None], np.uint8), "max")
        if has_failed[0]:
            raise ferrule.Unreachable(
                f"a newcomer did not get its state: {failure or 'see its log'}"
            )

    def _send_own_state(self, takers: list[int]) -> None:
        packed = Packed(self._training.own_state())
        text = packed.text()
        arrays = [np.array([len(text)], np.int64), text, *Transit(packed.tensors).arrays.values()]
        send = self._group.start.send
        wait_for_all(send(array, taker, _TAG) for array in arrays for taker in takers)

    def _receive_own_state(self, donor: int) -> None:
        group, training = self._group, self._training
        group.receive(length := np.zeros(1, np.int64), donor, _TAG)
        group.receive(text := bytearray(int(length[0])), donor, _TAG)
        own = Unpacked(bytes(text), training.own_state(), training.allocate)
        transit = Transit(own.tensors, aside=own.reused)
        wait_for_all(group.start.receive(each, donor, _TAG) for each in transit.arrays.values())
        self._own = own, transit

    def _download(self, tensors: dict[str, Any], can_win: bool) -> None:
        training = self._training
        holds_aside = self.is_behind and training.steps > 0 and training.standing != Standing.BROKEN
        aside = {*training.shared_weights(), *(self._shared.reused if self._shared else ())}
        self._transit = Transit(tensors, aside if holds_aside else ())
        state = ferrule.SharedState(self._transit.arrays, self.steps)
        try:
            report = self._group.sync(state, strategy="popular" if can_win else "receive_only")
        except ferrule.NoState as error:
            raise ferrule.PeerLost(f"the peers that were ahead are gone: {error}") from None
        finally:
            if not state.valid and not holds_aside:
                training.standing = Standing.BROKEN
        self.members, self.diverged = report.members, report.diverged
        if not holds_aside:
            self._transit.land(self.diverged)
            if self.is_behind and self.diverged:
                training.standing = Standing.BROKEN
        self._held = self.diverged if holds_aside else ()

    def install(self) -> None:
        training = self._training
        self._transit.land(self._held)
        if self._shared is not None:
            training.load_shared_state(self._shared.state)
        if self._own is not None:
            own, transit = self._own
            transit.land(own.tensors)
            training.load_own_state(own.state)
        if self._schedules is not None:
            training.schedules.load(self._schedules)
        training.steps = self.steps
        training.standing = Standing.ADMITTED if self._joins_a_run else Standing.MEMBER


def wait_for_all(calls: Iterable[ferrule.Pending]) -> list[ferrule.Report]:
    """Raises the first failure, once all have ended. It takes them from `calls` a few at a time."""
    reports, failures, to_start = [], [], iter(calls)
    in_flight = collections.deque(itertools.islice(to_start, _MAX_IN_FLIGHT))
    while in_flight:
        try:
            reports.append(in_flight.popleft().wait())
        except ferrule.Error as error:
            failures.append(error)
        in_flight.extend(itertools.islice(to_start, 1))
    if failures:
        raise failures[0]
    return reports
