"""The roles of a sync and the phases of a peer, neither of which needs a network."""

import itertools

import pytest

import ferrule
from ferrule.torch._lifecycle import Lifecycle, Phase
from ferrule.torch._roles import Position, assign_roles

BROKEN, FRESH, ADMITTED, MEMBER = Phase


def at(phase, steps, *, is_pending=False, may_found=True, is_in_step=False, site=0):
    return Position(phase, 2 * steps + (not is_pending), may_found, is_in_step, site)


def test_members_at_one_step_leave_the_choice_to_the_core():
    roles = assign_roles([at(MEMBER, 7)] * 3)
    assert (roles.steps, roles.describer, roles.candidates) == (7, 0, {0, 1, 2})
    assert not (roles.behind or roles.newcomers or roles.donor_of or roles.is_founding)


def test_a_new_run_starts_from_the_first_peer_that_may_found_it():
    roles = assign_roles([at(FRESH, 0, may_found=False), at(FRESH, 0), at(FRESH, 0)])
    assert roles.is_founding and not roles.behind and not roles.newcomers
    assert (roles.describer, roles.candidates, roles.donor_of) == (1, {1}, {0: 1, 2: 1})


def test_founders_resume_from_the_newest_checkpoint_whoever_may_found():
    newest = at(FRESH, 9, may_found=False)
    roles = assign_roles([at(FRESH, 4), newest, newest, at(BROKEN, 9)])
    assert roles.is_founding and not roles.newcomers
    assert (roles.steps, roles.describer, roles.candidates) == (9, 1, {1, 2})
    assert (roles.behind, roles.donor_of) == ({0, 3}, {0: 1, 3: 2})


@pytest.mark.parametrize("phase", [BROKEN, FRESH])
@pytest.mark.parametrize("of_run", [ADMITTED, MEMBER])
@pytest.mark.parametrize("steps", [0, 5, 9])
def test_a_newcomer_is_behind_whatever_checkpoint_it_brings(phase, of_run, steps):
    roles = assign_roles([at(phase, steps), at(of_run, 5)])
    assert (roles.steps, roles.describer, roles.candidates) == (5, 1, {1})
    assert roles.behind == roles.newcomers == {0}


def test_an_admitted_peer_is_no_candidate_beside_a_member():
    roles = assign_roles([at(ADMITTED, 5), at(MEMBER, 5), at(ADMITTED, 9)])
    assert (roles.steps, roles.describer, roles.candidates) == (5, 1, {1})
    assert (roles.behind, roles.newcomers, roles.donor_of) == ({2}, set(), {2: 0})


def test_a_member_that_owes_an_outer_step_is_behind_one_that_has_made_it():
    roles = assign_roles([at(MEMBER, 6, is_pending=True), at(MEMBER, 6)])
    assert (roles.steps, roles.behind, roles.newcomers) == (6, {0}, set())


def test_the_donors_take_turns():
    roles = assign_roles([at(MEMBER, 3)] * 2 + [at(FRESH, 0)] * 3)
    assert roles.donor_of == {2: 0, 3: 1, 4: 0}


def test_own_state_comes_from_the_same_site_or_crosses_once():
    members = [at(MEMBER, 3, site=site) for site in (0, 1)]
    roles = assign_roles(members + [at(FRESH, 0, site=site) for site in (1, 2, 1, 2, 0, 2)])
    assert roles.donor_of == {2: 1, 4: 1, 6: 0, 3: 0, 5: 3, 7: 3}


def test_any_peer_inside_a_step_is_interrupted():
    assert assign_roles([at(MEMBER, 3), at(FRESH, 3, is_in_step=True)]).interrupts_a_step
    assert not assign_roles([at(MEMBER, 3), at(FRESH, 3)]).interrupts_a_step


def test_an_evicted_peer_is_of_the_run_and_a_newcomer_is_not():
    assert at(ADMITTED, 3).is_of_run and at(FRESH, 3, is_in_step=True).is_of_run
    assert not at(FRESH, 3).is_of_run


def test_a_group_with_nothing_to_go_on_from_is_refused():
    with pytest.raises(ferrule.NoState, match="the last peer with a whole model was lost"):
        assign_roles([at(BROKEN, 3)] * 2)
    with pytest.raises(ferrule.NoState, match="there is no run to join"):
        assign_roles([at(FRESH, 3, may_found=False)] * 2)


def test_whichever_candidate_the_core_elects_is_as_far_as_the_describer():
    possible = [Position(phase, progress, True, False) for phase in Phase for progress in range(4)]
    for positions in itertools.product(possible, repeat=3):
        if all(each.phase == BROKEN for each in positions):
            continue
        roles = assign_roles(positions)
        assert roles.describer in roles.candidates
        assert {positions[rank] for rank in roles.candidates} == {max(positions)}
        assert not roles.candidates & (roles.behind | roles.donor_of.keys())


def test_a_newcomer_is_a_member_from_its_second_sync_until_it_starts_over():
    lifecycle = Lifecycle()
    assert lifecycle.phase == FRESH
    lifecycle.complete_sync(joins_a_run=True)
    assert lifecycle.phase == ADMITTED
    lifecycle.complete_sync(joins_a_run=False)
    assert lifecycle.phase == MEMBER
    lifecycle.start_over()
    assert lifecycle.phase == FRESH


def test_only_a_sync_mends_a_broken_state():
    lifecycle = Lifecycle()
    lifecycle.mark_broken()
    lifecycle.start_over()
    assert lifecycle.phase == BROKEN
    lifecycle.complete_sync(joins_a_run=True)
    assert lifecycle.phase == ADMITTED
