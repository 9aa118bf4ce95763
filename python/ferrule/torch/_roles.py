"""Who is behind, who describes the state, and who may offer tensors in a sync.

The roles are a pure function of the positions, which all members have gathered, so all assign
them alike.

The core's election (collectives/state/election.h) picks the tensors that win. It cannot assign
these roles too. `Communicator.sync` needs the same tensors on every peer, and a newcomer can
allocate an optimiser's only after a peer that is ahead has described them. The core also ranks
peers by the tensors that they have synced before, and cannot be told that a program has since
loaded a checkpoint over them.

The two cannot disagree, because this module only narrows the field. Every peer passes `steps` as
its revision, and all but the `candidates` pass `receive_only`, which never wins. The candidates all
have the describer's phase and progress, so whichever the core elects is at the step described. It
need not be the describer, whose tensors may have drifted. If all candidates die, the core elects
nobody, and the survivors start again from new positions.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import ferrule
from ferrule.torch._lifecycle import Phase


class Cue(enum.IntEnum):
    """What the members do after they have gathered the positions. See `Run` for the guests."""

    SYNC = 0
    MEAN = 1  # They take a mean, in which the guests have a part with no work.
    LOOP_CALL = 2  # Their loop makes a call of its own, so the guests must leave.


class Mark(NamedTuple):
    """How far a sponsor, or one of its followers, is in a log of means."""

    log: int = 0  # Its key, or 0 for none.
    means: int = 0


class Position(NamedTuple):
    """What a peer says of itself. The fields cross the wire as integers, in this order."""

    phase: int  # A `Phase`.
    progress: int  # See `TrainingState.progress`.
    may_found: int
    is_in_step: int
    site: int = 0  # Its number in the topology.
    wants_inner_state: int = 1  # If it takes another's own state.
    cue: int = Cue.SYNC
    history: int = 0  # See `TrainingState.history`.
    inner_history: int = 0  # That of the inner state that it has fetched, or 0 for none.
    # The fields of its `Mark`.
    log: int = 0
    means: int = 0

    @property
    def is_of_run(self) -> bool:
        """Whether the peer is in the run, or was until it was evicted."""
        return self.phase >= Phase.ADMITTED or self.is_in_step > 0


class Roles(NamedTuple):
    """Peers are given by their ranks."""

    steps: int  # Every member is at this step afterwards.
    is_founding: bool  # No member has the state of a live run.
    interrupts_a_step: bool  # Some member is inside `step`.
    describer: int  # It tells the others which tensors the state has, and all that is no tensor.
    behind: set[int]  # They are new to the run, or have another progress than the describer.
    newcomers: set[int]  # They come into a live run.
    candidates: set[int]  # The core may elect their tensors.
    # For each peer that takes another's own state, whose it takes. That may be a taker itself,
    # which passes on what it has got from another site.
    donor_of: dict[int, int]
    hands_over_inner_state: bool  # As a part of that.
    history: int
    cue: Cue
    has_sponsor: bool  # Some member keeps a log of means.


def someone_replays(positions: Sequence[Position]) -> bool:
    """Whether a follower is about to get the last means of its log."""
    marks = {Mark(each.log, each.means) for each in positions if each.log}
    return len(marks) > len({mark.log for mark in marks})


def _choose_donors(sites: Sequence[int], takers: list[int], donors: list[int]) -> dict[int, int]:
    """The donors of a site take turns. One without any gets the state once, through a taker."""
    donor_of: dict[int, int] = {}
    anywhere = itertools.cycle(donors)
    for site in sorted({sites[rank] for rank in takers}):
        takers_here = [rank for rank in takers if sites[rank] == site]
        donors_here = [rank for rank in donors if sites[rank] == site]
        if not donors_here:
            donors_here = [takers_here.pop(0)]
            donor_of[donors_here[0]] = next(anywhere)
        donor_of.update(zip(takers_here, itertools.cycle(donors_here)))
    return donor_of


def assign_roles(positions: Sequence[Position]) -> Roles:
    """Takes the positions by rank. Raises `NoState` if the group has no state to go on from."""
    ranks = range(len(positions))
    best = max(positions, key=lambda each: (each.phase, each.progress, each.may_found))
    describer = positions.index(best)
    if best.phase == Phase.BROKEN:
        raise ferrule.NoState("the last peer with a whole model was lost; load a checkpoint")
    is_founding = best.phase == Phase.FRESH
    if is_founding and not any(each.may_found for each in positions):
        raise ferrule.NoState("there is no run to join, and `may_found` is False")

    steps = best.progress // 2
    new = {rank for rank in ranks if positions[rank].phase < min(best.phase, Phase.ADMITTED)}
    behind = new | {rank for rank in ranks if positions[rank].progress != best.progress}
    # A new run starts from the describer's model, with its buffers.
    takers = set(ranks) - {describer} if is_founding and steps == 0 else behind
    donors = [rank for rank in ranks if rank not in takers]
    return Roles(
        steps=steps,
        is_founding=is_founding,
        interrupts_a_step=any(each.is_in_step for each in positions),
        describer=describer,
        behind=behind,
        newcomers=set() if is_founding else new,
        candidates={rank for rank in donors if positions[rank].phase == best.phase},
        donor_of=_choose_donors([each.site for each in positions], sorted(takers), donors),
        hands_over_inner_state=any(
            positions[rank].wants_inner_state and positions[rank].inner_history != best.history
            for rank in takers
        ),
        history=best.history,
        cue=Cue(max(each.cue for each in positions)),
        has_sponsor=any(each.log for each in positions),
    )
