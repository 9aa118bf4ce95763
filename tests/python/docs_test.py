"""Runs each Python program of the manual as two peers."""

import pytest
from user_programs import blocks, run_as_two_peers

PROGRAMS = blocks("python")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs(cluster, name):
    run_as_two_peers(cluster, PROGRAMS[name])
