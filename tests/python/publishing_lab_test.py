"""Publishing on its defaults, through the NAT routers and the slow links of the lab."""

import json
import os
import sys
from subprocess import PIPE

import numpy as np
import pytest
from lab import Lab, Shape
from lab_support import PROGRAMS

import ferrule

COUNT = 2_000_000
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "FERRULE_SECRET": "the secret of a test's run",
    "PYTHONPATH": os.pathsep.join(sys.path),
}

pytestmark = pytest.mark.usefixtures("can_make_a_lab")


def follow(role, options):
    """Answers each line, which is a revision, with what came of publishing or awaiting that."""
    values = np.zeros(COUNT, np.float32)
    state = ferrule.SharedState({"values": values})
    with getattr(ferrule, role).open(state, **options) as follower:
        print("{}", flush=True)
        for revision in map(int, sys.stdin):
            wanted = np.random.default_rng(revision).random(COUNT, np.float32)
            answer = {}
            try:
                if role == "Publisher":
                    values[:], state.revision = wanted, revision
                    follower.publish()
                elif follower.update(timeout=60):
                    answer = {"is_right": np.array_equal(values, wanted)}
            except ferrule.Error as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(answer), flush=True)


def start(lab, host, role, master, **options):
    command = [sys.executable, __file__, role, json.dumps({"master": master, **options})]
    process = lab.start(host, command, stdin=PIPE, stdout=PIPE, env=ENVIRONMENT)
    assert process.stdout.readline() == "{}\n"
    return process


def ask(process, revision):
    print(revision, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


@pytest.mark.parametrize(
    ("closed", "flags"), [("ab", []), ("tb", []), ("ta", []), ("tab", ["--relay"])]
)
def test_revisions_reach_subscribers_whoever_is_behind_nat(closed, flags):
    with Lab([*"tab", "master"], PROGRAMS, homes={f"home-{h}": [h] for h in closed}) as lab:
        master = lab.start_master("master", *flags, env=ENVIRONMENT)
        trainer = start(lab, "t", "Publisher", master)
        workers = [start(lab, host, "Subscriber", master) for host in "ab"]
        for revision in 1, 2:
            ask(trainer, revision)
            assert [ask(each, revision) for each in workers] == [{"is_right": True}] * 2


def test_two_closed_ends_without_a_relay_are_told_so():
    with Lab([*"ta", "master"], PROGRAMS, homes={"one": ["t"], "two": ["a"]}) as lab:
        master = lab.start_master("master", env=ENVIRONMENT)
        ask(start(lab, "t", "Publisher", master, name="trainer"), 1)
        error = ask(start(lab, "a", "Subscriber", master, peer_timeout=2), 1)["error"]
        assert error.startswith("Unreachable") and "trainer" in error and "--relay" in error


def test_a_revision_crosses_to_a_site_once_in_whatever_order_its_workers_came():
    near, far = ["t", "a", "b", "master"], ["x", "y", "z"]
    with Lab(near + far, PROGRAMS) as lab:
        link = lab.link(near, far, Shape(10, 200))
        master = lab.start_master("master", env=ENVIRONMENT)
        trainer = start(lab, "t", "Publisher", master, site="near")
        workers = [
            start(lab, host, "Subscriber", master, site="far" if host in far else "near")
            for host in "xaybz"
        ]
        ask(trainer, 1)
        assert [ask(each, 1) for each in workers] == [{"is_right": True}] * 5
        assert 1 < link.carried_bytes() / (4 * COUNT) < 1.9


if __name__ == "__main__":
    follow(sys.argv[1], json.loads(sys.argv[2]))
