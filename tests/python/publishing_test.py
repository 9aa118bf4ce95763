"""Publishers and subscribers of plain arrays."""

import math
import os
import signal
import threading
from datetime import timedelta

import numpy as np
import pytest
from process_test import is_asleep, start
from support import PATIENCE_S, context, die, eventually

import ferrule

SIZES = {"bias": 3, "embedding": 700_001, "weight": 300_000}


def arrays_at(revision):
    random = np.random.default_rng(revision)
    return {name: random.random(size, np.float32) for name, size in SIZES.items()}


class Replica:
    """Arrays whose values follow from their revision, so that a mixture shows."""

    def __init__(self):
        self.arrays = arrays_at(0)
        self.state = ferrule.SharedState(self.arrays)

    def holds(self, revision):
        expected = arrays_at(revision)
        return self.state.revision == revision and all(
            np.array_equal(array, expected[name]) for name, array in self.arrays.items()
        )

    def publish(self, publisher, revision):
        for name, array in arrays_at(revision).items():
            self.arrays[name][:] = array
        self.state.revision = revision
        publisher.publish()

    def update_until(self, subscriber, last):
        """Returns the revisions that it saw."""
        seen = []
        while last not in seen:
            assert subscriber.update(PATIENCE_S) and self.holds(self.state.revision)
            seen.append(self.state.revision)
        return seen


def follow(master, last, has_first=None):
    own = Replica()
    with ferrule.Subscriber.open(own.state, master=master, topic="policy") as subscriber:
        seen = []
        if has_first is not None:
            seen = own.update_until(subscriber, 1)
            has_first.set()
        return seen + own.update_until(subscriber, last)


def publish_and_die(master, revision, may_die):
    own = Replica()
    publisher = ferrule.Publisher.open(own.state, master=master, topic="policy")
    own.publish(publisher, revision)
    may_die.recv()
    die()


@pytest.fixture
def trainer():
    return Replica()


@pytest.fixture
def worker():
    return Replica()


@pytest.fixture
def publisher(cluster, trainer):
    with ferrule.Publisher.open(trainer.state, cluster.address, topic="policy") as publisher:
        yield publisher
        publisher.abort()


@pytest.fixture
def subscriber(cluster, worker):
    with ferrule.Subscriber.open(worker.state, cluster.address, topic="policy") as subscriber:
        yield subscriber


def test_an_update_is_never_a_mixture(cluster, trainer, publisher):
    workers = [cluster.spawn(follow, cluster.address, 40) for _ in range(3)]
    eventually(lambda: publisher.subscribers == 3)
    for revision in range(1, 41):
        trainer.publish(publisher, revision)
        for array in trainer.arrays.values():
            array.fill(-1)  # The snapshot has been taken.
    for each in workers:
        seen = each.result()
        assert seen == sorted(set(seen))
    assert publisher.bytes_sent > 0


def test_only_update_writes_and_it_skips_ahead(trainer, worker, publisher, subscriber):
    assert not subscriber.update() and not subscriber.update(timedelta(milliseconds=10))
    trainer.publish(publisher, 1)
    eventually(lambda: subscriber.bytes_received > 0 and publisher.subscribers == 1)
    for revision in range(2, 6):
        trainer.publish(publisher, revision)
    publisher.close()  # It returns once the subscriber has the last one.
    assert worker.holds(0)
    assert subscriber.update(math.inf) is True and worker.holds(5)
    assert subscriber.update() is False and worker.holds(5)


def test_an_update_undoes_the_workers_own_changes(trainer, worker, publisher, subscriber):
    trainer.publish(publisher, 1)
    worker.update_until(subscriber, 1)
    worker.arrays["embedding"][5] = -1
    trainer.state.revision = 2
    publisher.publish()
    assert subscriber.update(PATIENCE_S) and worker.state.revision == 2
    assert np.array_equal(worker.arrays["embedding"], trainer.arrays["embedding"])


def test_topics_are_separate(cluster, trainer, worker, publisher):
    other = Replica()
    with (
        ferrule.Publisher.open(other.state, cluster.address, topic="critic") as critic,
        ferrule.Subscriber.open(worker.state, cluster.address, topic="critic") as subscriber,
    ):
        trainer.publish(publisher, 9)
        other.publish(critic, 2)
        assert worker.update_until(subscriber, 2) == [2]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_subscriber_holds_up_nobody(cluster, trainer, publisher, fate):
    trainer.publish(publisher, 1)
    has_first = context.Event()
    victim = cluster.spawn(follow, cluster.address, 6, has_first)
    assert has_first.wait(PATIENCE_S)
    trainer.publish(publisher, 2)
    os.kill(victim.process.pid, fate)
    survivor = cluster.spawn(follow, cluster.address, 6)
    for revision in range(3, 7):
        trainer.publish(publisher, revision)
    assert survivor.result()[-1] == 6
    if fate == signal.SIGSTOP:
        os.kill(victim.process.pid, signal.SIGCONT)
        assert victim.result()[-1] == 6


def lose_a_publisher_after(revision, cluster, worker, subscriber):
    may_die, order = context.Pipe(duplex=False)
    doomed = cluster.spawn(publish_and_die, cluster.address, revision, may_die)
    worker.update_until(subscriber, revision)
    order.send(None)
    assert doomed.result() is None


def test_a_late_joiner_gets_the_revision_of_a_dead_publisher(cluster, worker, subscriber):
    lose_a_publisher_after(3, cluster, worker, subscriber)
    assert cluster.spawn(follow, cluster.address, 3).result() == [3]
    assert subscriber.bytes_sent > 0
    assert not subscriber.update() and worker.holds(3)


@pytest.mark.parametrize("resumes_at", [6, 2])
def test_a_restarted_publisher_takes_over(cluster, trainer, worker, subscriber, resumes_at):
    lose_a_publisher_after(5, cluster, worker, subscriber)
    with ferrule.Publisher.open(trainer.state, cluster.address, topic="policy") as publisher:
        trainer.publish(publisher, resumes_at)
        assert worker.update_until(subscriber, resumes_at) == [resumes_at]


@pytest.mark.parametrize("embedding", [np.zeros(5, np.float32), np.zeros(700_001, np.int32), None])
def test_a_mismatch_names_the_first_tensor_and_writes_nothing(
    cluster, trainer, publisher, embedding
):
    arrays = {"bias": np.zeros(3, np.float32), "weight": np.zeros(7, np.float32)}
    if embedding is not None:
        arrays["embedding"] = embedding
    state = ferrule.SharedState(arrays)
    trainer.publish(publisher, 1)
    with ferrule.Subscriber.open(state, cluster.address, topic="policy") as subscriber:
        for _ in range(2):
            with pytest.raises(ferrule.Mismatch, match='"embedding"'):
                subscriber.update(PATIENCE_S)
    assert state.revision == 0 and state.valid
    assert not any(array.any() for array in arrays.values())


@pytest.mark.parametrize("kind", [ferrule.Publisher, ferrule.Subscriber])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": {"weight": np.ones(1)}}, "is a dict, not a SharedState"),
        ({"topic": 7}, "`topic`"),
        ({"topic": "x" * 97}, "`topic`"),
        ({"group": "a"}, "no option `group`"),
        ({"shard": 2, "shards": 2}, "`shard"),
        ({"shard": -1}, "`shard`"),
        ({"peer_timeout": "long"}, "`peer_timeout`"),
        ({"master": "127.0.0.1:99999"}, "99999"),
    ],
)
def test_open_refuses_bad_input(cluster, kind, options, words):
    good = {"state": ferrule.SharedState({"weight": np.ones(1)}), "master": cluster.address}
    with pytest.raises(ferrule.InvalidArgument, match=words):
        kind.open(**good | options)


def test_bad_calls_do_no_harm(trainer, worker, publisher, subscriber):
    for timeout in (-1, -math.inf, math.nan, None, "soon"):
        with pytest.raises(ferrule.InvalidArgument, match="`timeout`"):
            subscriber.update(timeout)
    worker.arrays["bias"].flags.writeable = False
    with pytest.raises(ferrule.InvalidArgument, match='"bias" is read-only'):
        subscriber.update()
    worker.arrays["bias"].flags.writeable = True
    trainer.arrays["bias"].dtype = np.int32
    with pytest.raises(ferrule.InvalidArgument, match="other tensors"):
        publisher.publish()
    trainer.arrays["bias"].dtype = np.float32
    trainer.publish(publisher, 1)
    assert worker.update_until(subscriber, 1) == [1]


def test_closing_ends_a_wait_and_keeps_the_counters(trainer, worker, publisher, subscriber):
    trainer.publish(publisher, 1)
    worker.update_until(subscriber, 1)
    closer = threading.Timer(0.05, subscriber.close)
    closer.start()
    with pytest.raises(ferrule.Closed):
        subscriber.update(math.inf)
    closer.join()
    publisher.close()
    with pytest.raises(ferrule.Closed):
        publisher.publish()
    assert publisher.bytes_sent > 0 and subscriber.bytes_received > 0


def test_an_exception_waits_for_no_subscriber(cluster, trainer):
    frozen = cluster.spawn(follow, cluster.address, 1)
    with (
        pytest.raises(KeyError),
        ferrule.Publisher.open(
            trainer.state, cluster.address, topic="policy", peer_timeout=3600
        ) as publisher,
    ):
        eventually(lambda: publisher.subscribers == 1)
        os.kill(frozen.process.pid, signal.SIGSTOP)
        trainer.publish(publisher, 1)
        raise KeyError
    with pytest.raises(ferrule.Closed):
        publisher.publish()


def forking(master):
    trainer, worker = Replica(), Replica()
    ends = [ferrule.Publisher.open(trainer.state, master)]
    ends.append(ferrule.Subscriber.open(worker.state, master))
    if (child := os.fork()) == 0:
        with pytest.raises(ferrule.Closed, match="parent"):
            ends[0].publish()
        with pytest.raises(ferrule.Closed, match="parent"):
            ends[1].update(math.inf)
        ends[0].close()
        ends.clear()
        os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    trainer.publish(ends[0], 1)
    return worker.update_until(ends[1], 1)


def test_a_forked_child_leaves_its_parent_alone(cluster):
    assert cluster.spawn(forking, cluster.address).result() == [1]


BOTH = """
import math, os, signal, sys, threading, numpy as np, ferrule
# A job that a shell starts in the background ignores SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
state = lambda: ferrule.SharedState({"weight": np.zeros(1 << 18)})
publisher = ferrule.Publisher.open(published := state(), sys.argv[1])
subscriber = ferrule.Subscriber.open(state(), sys.argv[1])
def publish():
    published.revision += 1
    publisher.publish()
def repeat(call):
    def forever():
        while True:
            call()
    threading.Thread(target=forever, daemon=True).start()
"""


@pytest.mark.parametrize(
    "ending",
    [
        "publish()",
        "repeat(lambda: subscriber.update(math.inf))",
        "repeat(publish); subscriber.update(math.inf); repeat(subscriber.update)",
        "del publisher, subscriber",
        "sys.exit(os.wait()[1] if os.fork() else 0)",
    ],
)
def test_exit_is_clean(cluster, ending):
    quiet = "import warnings; warnings.filterwarnings('ignore', '.*use of fork')"
    with start(cluster, quiet + BOTH + ending) as process:
        assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 0


def test_ctrl_c_ends_an_update_and_the_next_one_works(cluster):
    script = """
try:
    print(flush=True)
    subscriber.update(math.inf)
except KeyboardInterrupt:
    publish()
    print(subscriber.update(math.inf))
"""
    with start(cluster, BOTH + script) as process:
        process.stdout.readline()
        eventually(lambda: is_asleep(process))
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("True\n", "")
