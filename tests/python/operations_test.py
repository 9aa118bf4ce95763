"""The Python API with NumPy alone."""

import array
import gc
import json
import pickle
import threading
import weakref
from datetime import timedelta

import numpy as np
import pytest
from support import die, eventually

import ferrule

equal = np.testing.assert_array_equal


def collectives(comm):
    rank, own = comm.rank, np.array([comm.rank + 1])
    for dtype in "i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split():
        values = np.full((3, 5), rank + 1, dtype)
        report = comm.all_reduce(values, op=" Prod\n")
        equal(values, np.full((3, 5), 6))
    assert (report.peers, report.attempts, report.contributors[2].name) == (3, 1, "peer-2")
    assert pickle.loads(pickle.dumps(report)) == report

    one, three, six = (np.zeros(count, int) for count in (1, 3, 6))
    comm.broadcast(own, 1, out=one)
    equal(one, [2])
    comm.reduce(own, "max", 2, out=one)
    equal(one, [3 if rank == 2 else 2])
    comm.all_gather(own.repeat(rank + 1), six, counts=[1, 2, 3])
    equal(six, [1, 2, 2, 3, 3, 3])
    comm.reduce_scatter(six, three[: rank + 1], counts=np.array([1, 2, 3]))
    equal(three[: rank + 1], 3 * (rank + 1))
    comm.gather(own, three if rank == 0 else None)
    comm.scatter(three[::-1].copy() if rank == 0 else None, one)
    equal(one, [3 - rank])
    comm.all_to_all(
        six,
        wide := np.zeros(3 * rank + 3, int),
        send_counts=[1, 2, 3],
        receive_counts=[rank + 1] * 3,
    )
    equal(wide, rank + 1)
    comm.scan(own, out=one)
    equal(one, [[1], [3], [6]][rank])
    comm.exclusive_scan(own, out=one)
    equal(one, [[1], [1], [3]][rank])

    sent = comm.start.send(own, (rank + 1) % 3, tag=7)
    assert comm.receive(one, tag=7).source == (rank + 2) % 3 == one[0] - 1
    assert sent.wait() is sent.wait()

    batch = [np.full(4, index) for index in range(5)]
    assert [each.peers for each in comm.all_reduce_batch(batch, max_in_flight=2)] == [3] * 5
    equal([each[0] for each in batch], [0, 3, 6, 9, 12])

    with comm.split(rank % 2, key=-rank) as part:
        assert (part.size, part.rank) == [(2, 1), (1, 0), (2, 0)][rank]
        comm.barrier()
    assert comm.optimize_ring().ring == comm.ring and sorted(comm.ring) == [0, 1, 2]
    assert comm.census().peers_in_group == len(comm.members) == 3
    assert comm.statistics().engine == "epoll"
    assert {flow.path for flow in comm.flows()} == {"primary"}
    comm.barrier()


def test_every_operation(cluster):
    cluster.run(3, collectives, engine="EPOLL", transport="tcp", peer_timeout=timedelta(seconds=9))


def quantized(comm):
    values = np.random.default_rng(comm.rank).random(100_000, np.float32)
    exact, residual = np.empty_like(values), np.zeros_like(values)
    plain = comm.all_reduce(values, "avg", out=exact)
    packed = comm.all_reduce(values, "avg", quantize="int8", residual=residual)
    assert packed.bytes_sent < plain.bytes_sent / 3 and residual.any()
    np.testing.assert_allclose(values, exact, atol=0.01)
    return values.tobytes()


def test_quantised_results_are_the_same_bits(cluster):
    assert len(set(cluster.run(2, quantized))) == 1


def sparse(comm):
    values, residual = np.full(8192, 0.5, np.float32), np.zeros(8192, np.float32)
    values[comm.rank :: 4096] = -3
    comm.all_reduce(values, top_k=1 / 4096, value_bits=4, residual=residual)
    return values.nonzero()[0].tolist(), float(values.sum()), float(residual.sum())


def test_a_sparse_call_sends_the_largest_values_and_keeps_the_rest(cluster):
    assert cluster.run(2, sparse) == [([0, 1, 4096, 4097], -12, 4095)] * 2


def read_only(values):
    values.flags.writeable = False
    return values


def unusable(comm):
    cases = [
        (np.ones(8)[::2], {}, "not contiguous"),
        (np.ones(4)[::-1], {}, "not contiguous"),
        (np.ones((2, 2), order="F"), {}, "not contiguous"),
        (np.broadcast_to(1.0, 4), {}, "not contiguous"),
        (read_only(np.ones(4)), {}, "read-only"),
        (bytes(32), {}, "read-only"),
        (np.ones(4, ">f8"), {}, ">f8"),
        (np.ones(4, bool), {}, "bool"),
        (np.ones(4, complex), {}, "complex128"),
        (np.ones(4, object), {}, "object"),
        (np.ones(4, "timedelta64[s]"), {}, "timedelta64"),
        (np.ma.ones(4), {}, "masked"),
        (np.zeros(33, np.uint8)[1:].view(float), {}, "aligned"),
        ([1.0] * 4, {}, "is a list"),
        (None, {}, "None"),
        (np.ones(4), {"op": "mean"}, "not one of sum, avg"),
        (np.ones(4), {"timeout": float("nan")}, "seconds"),
        (np.ones(4), {"quantise": "int8"}, "no option `quantise`"),
        (np.ones(4), {"restore": "no"}, "`restore`"),
        (np.ones(4), {"op": "bit_or"}, "not defined"),
    ]
    for given, options, words in cases:
        values = np.ones(4)
        with pytest.raises(ferrule.Mismatch if comm.rank else ferrule.InvalidArgument, match=words):
            comm.all_reduce(values) if comm.rank else comm.all_reduce(given, **options)
        equal(values, 1)

    # The order of calls has held, and these are usable as they stand.
    for given in (array.array("d", [1]), np.array(1.0), np.ones((1, 1))):
        comm.all_reduce(given)
        equal(np.asarray(given).ravel(), [2])
    comm.all_reduce(np.ones(0))
    comm.all_reduce(read_only(np.ones(4)), out=values)
    equal(values, 2)


def test_an_unusable_array_is_an_error_on_every_peer(cluster):
    cluster.run(2, unusable)


def in_flight(comm):
    if comm.rank == 1:
        comm.receive(np.zeros(1))
        comm.all_reduce(values := np.ones(1 << 20))
        equal(values, 3)
        return
    values = np.full(1 << 20, 2.0)
    pending, alive = comm.start.all_reduce(values), weakref.ref(values)
    with pytest.raises(ferrule.InvalidArgument, match="overlaps"):
        comm.send(values, 1)
    del values
    gc.collect()
    assert alive() is not None and not pending.ready(0.05)
    comm.send(np.zeros(1), 1)
    assert pending.wait().peers == 2 and alive() is None


def test_an_array_lives_exactly_as_long_as_its_operation(cluster):
    cluster.run(2, in_flight)


def losing_a_peer(comm):
    values = np.ones(1 << 20)
    if comm.rank == 2:
        die()
    with pytest.raises(ferrule.PeerLost, match="peer-2"):
        comm.all_reduce(values)
    assert comm.size == comm.all_reduce(values, on_peer_loss="retry").peers == 2
    equal(values, 2)
    comm.close()
    with pytest.raises(ferrule.Closed):
        comm.barrier()


def test_a_lost_peer_is_named(cluster):
    cluster.run(3, losing_a_peer)


def founder(master):
    comm = ferrule.Communicator.join(master=master, port=0)
    state = ferrule.SharedState({"w": np.arange(9.0), "own": np.ones(1)}, 3, may_differ=["own"])
    comm.sync(state)
    state.revision += 1
    eventually(lambda: comm.count_waiting().waiting == 1)
    assert comm.admit_peers() == 1
    return comm.sync(state)


def joiner(master, trace):
    comm = ferrule.Communicator.join(master=f" {master}\n", port=0)
    weights, own = np.zeros(9), np.zeros(1)
    state = ferrule.SharedState({"w": weights, "own": own}, revision=99, may_differ=["own"])
    report = comm.sync(state)
    equal(weights, np.arange(9))
    assert (state.revision, state.valid, own[0]) == (4, True, 1)
    comm.write_trace(trace)
    return report


def test_a_joiner_gets_the_state(cluster, tmp_path):
    first = cluster.spawn(founder, cluster.address)
    eventually(lambda: cluster.master.peers == 1)
    second = cluster.spawn(joiner, cluster.address, tmp_path / "trace.json").result()
    assert first.result().hash == second.hash and "w" in second.diverged
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())


def syncing_with_progress(comm):
    weights = np.full(40 << 20, comm.rank, np.uint8)
    state = ferrule.SharedState({"w": weights}, revision=1 - comm.rank)
    calls = []

    def note(done_bytes, total_bytes):
        calls.append((done_bytes, total_bytes, threading.get_ident()))

    comm.sync(state, progress=note)
    steps = [0, 16 << 20, 32 << 20, 40 << 20] if comm.rank == 1 else []
    assert len(calls) >= len(steps) and calls == sorted(calls)
    assert calls[:1] + calls[-1:] == [
        (done, weights.size, threading.get_ident()) for done in steps[:1] + steps[-1:]
    ]

    def fail(done_bytes, total_bytes):
        calls.append(done_bytes)
        raise ZeroDivisionError("from the callback")

    calls.clear()
    weights[:] = 5 + comm.rank
    state.revision = 3 - comm.rank
    if comm.rank == 1:
        with pytest.raises(ZeroDivisionError, match="from the callback"):
            comm.sync(state, progress=fail)
        assert calls == [0]
    else:
        assert len(comm.sync(state, progress=fail).members) == 2
    assert state.valid and state.revision == 3 and (weights == 5).all()

    with pytest.raises(ferrule.Mismatch if comm.rank == 0 else ferrule.InvalidArgument):
        comm.sync(state, progress=None if comm.rank == 0 else "a bar")
    comm.barrier()


def test_a_sync_reports_progress_and_outlives_a_callback_that_raises(cluster):
    cluster.run(2, syncing_with_progress)


def interrupted_in_progress(comm):
    def interrupt(done_bytes, total_bytes):
        raise KeyboardInterrupt

    state = ferrule.SharedState({"w": np.full(9, comm.rank)}, revision=1 - comm.rank)
    if comm.rank == 1:
        with pytest.raises(KeyboardInterrupt):
            comm.sync(state, progress=interrupt)
    else:
        assert comm.sync(state).revision == 1


def test_an_interrupt_in_the_progress_callback_holds_nobody_up(cluster):
    cluster.run(2, interrupted_in_progress)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_peers": 0}, "min_peers"),
        ({"min_peers": -1}, "min_peers"),
        ({"port": 70_000}, "port"),
        ({"engine": "select"}, "io_uring, epoll"),
        ({"peer_timeout": "soon"}, "peer_timeout"),
        ({"secret": b"0123456789abcdef"}, r"^`secret` has the wrong type, or is out of range$"),
        ({"minpeers": 2}, "no option"),
    ],
)
def test_bad_options_are_named(cluster, options, words):
    with pytest.raises(ferrule.InvalidArgument, match=words):
        ferrule.Communicator.join(cluster.address, **options)
