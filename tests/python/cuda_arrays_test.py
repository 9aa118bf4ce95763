"""Device arrays and stream-ordered calls in the plain API, on the mock of the CUDA driver."""

import functools
import threading

import numpy as np
import pytest
from mock_cuda import DEVICE, FOLDER, Array, Stream, devices_with_contexts, needs_mock
from support import die, eventually, start_afresh

import ferrule

pytestmark = needs_mock


@pytest.fixture(autouse=True)
def on_the_mock(monkeypatch):
    start_afresh(monkeypatch, LD_LIBRARY_PATH=FOLDER)


def every_call(comm, make, **options):
    """Starts one of each, and returns what they write and their `Pending`s."""

    def own(count):
        return make(np.arange(count, dtype=np.float32) + comm.rank)

    start, other, outs = comm.start, 1 - comm.rank, [own(6) for _ in range(12)]
    pendings = [
        start.all_reduce(outs[0], **options),
        start.all_reduce(outs[1], "premul_sum", factor=np.float32([comm.rank + 2]), **options),
        start.broadcast(outs[2], 1, **options),
        start.reduce(outs[3], "max", 0, **options),
        start.all_gather(own(3), outs[4], **options),
        start.reduce_scatter(own(12), outs[5], **options),
        start.gather(own(3), outs[6] if comm.rank else None, 1, **options),
        start.scatter(None if comm.rank else own(12), outs[7], 0, **options),
        start.all_to_all(outs[8], **options),
        start.scan(outs[9], **options),
        start.exclusive_scan(outs[10], **options),
        start.barrier(**options),
    ]
    with ferrule.stream_batch(), ferrule.stream_batch():
        pendings.append(start.send(own(6), other, **options))
        pendings.append(start.receive(outs[11], other, **options))
    return outs, pendings


def all_forms(comm):
    stream, seen = Stream(), []
    on_device = functools.partial(Array, stream=stream)
    for make, is_ordered in ((np.array, False), (on_device, False), (on_device, True)):
        outs, pendings = every_call(comm, make, stream_ordered=is_ordered)
        if is_ordered:
            stream.synchronize()
        else:
            [pending.wait() for pending in pendings]
        seen.append([getattr(out, "values", out).tolist() for out in outs])
    assert seen[0] == seen[1] == seen[2]
    assert seen[0][1] == [2 * index + 3 * (index + 1) for index in range(6)]

    comm.all_reduce(array := on_device([1, 2]), stream_ordered=True)
    assert array.values.tolist() == [2, 4]
    comm.sync(
        ferrule.SharedState({"array": (array := Array([comm.rank]))}, comm.rank), stream=stream
    )
    assert array.values.tolist() == [1]
    return devices_with_contexts()


def test_every_call_gives_on_a_device_what_it_gives_on_the_host(cluster):
    assert cluster.run(2, all_forms) == [[DEVICE]] * 2


def queued(comm):
    stream, elsewhere, seen = Stream(), Stream(), []
    array, factor = Array(np.zeros(1000), elsewhere), Array([0.0], elsewhere)
    options = {"stream": stream, "stream_ordered": True}
    comm.reserve_pinned(DEVICE, 1 << 22)
    pinned = comm.statistics().pinned_bytes
    if comm.rank == 1:
        comm.receive(np.empty(1), 0)
    stream.launch(lambda: array.values.fill(1))
    stream.launch(lambda: factor.values.fill(5))
    first = comm.start.all_reduce(array, **options)
    second = comm.start.all_reduce(array, "premul_sum", factor=factor, **options)
    stream.launch(lambda: seen.append(set(array.values)))
    if comm.rank == 0:
        assert not first.ready(0.05) and not stream.query() and not seen
        comm.send(np.ones(1), 1)
    stream.synchronize()
    assert first.ready() and second.wait().peers == 2
    assert comm.statistics().pinned_bytes == pinned >= 1 << 22

    # The kernel needs the GIL, so these would hang if they kept it while they wait.
    release = threading.Event()
    stream.launch(release.wait)
    threading.Timer(0.05, release.set).start()
    comm.start.all_reduce(array, **options)
    return seen, set(array.values)


@pytest.mark.parametrize("traps", ["", "one_queue,blocking_calls"])
def test_ordered_calls_return_at_once_and_queue_on_one_array(cluster, monkeypatch, traps):
    monkeypatch.setenv("MOCK_CUDA_TRAPS", traps)
    assert cluster.run(2, queued) == [([{20}], {40})] * 2


def losing(comm):
    stream = Stream()
    if comm.rank == 2:
        [comm.receive(np.empty(1), rank) for rank in (0, 1)]
        die()
    pending = comm.start.all_reduce(Array([1.0], stream), stream_ordered=True)
    comm.send(np.ones(1), 2)
    stream.synchronize()
    eventually(pending.ready)
    with pytest.raises(ferrule.PeerLost, match="peer-2"):
        pending.wait()

    pending = comm.start.receive(Array([1.0], stream), stream_ordered=True)
    assert not stream.query()
    comm.abort()
    stream.synchronize()
    with pytest.raises(ferrule.OutcomeUnknown):
        pending.wait()
    return True


def test_a_lost_peer_and_an_abort_release_the_stream(cluster):
    assert cluster.run(3, losing) == [True, True, None]


def refusals(comm):
    ones, stream = np.ones((2, 2), np.float32), Stream()
    address = Array(ones).values.ctypes.data
    read_only = Array(ones, data=(address, True))
    for array, options, words in [
        (read_only, {}, "read-only"),
        (Array(ones, strides=(4, 8)), {}, "not contiguous"),
        (Array(ones, data=(address + 1, False)), {}, "not aligned"),
        (Array(ones, mask=ones), {}, "masked"),
        (Array(ones, typestr="|b1"), {}, "type bool"),
        (Array(ones, shape=None), {}, "malformed"),
        (Array(ones, stream), {"out": Array(ones, Stream())}, "different CUDA streams"),
        (Array(ones), {"stream": "main"}, "not a CUDA stream"),
        (Array(ones), {"stream": -1}, "not a CUDA stream"),
        (Array(ones), {"stream_ordered": "yes"}, "stream_ordered"),
        (Array(ones), {"op": "premul_sum", "factor": 2}, "factor is a int"),
        (Array(ones), {"op": "premul_sum", "factor": Array(ones[0, :1])}, "factor"),
    ]:
        with pytest.raises(ferrule.InvalidArgument, match=words):
            comm.all_reduce(array, **options)
    for device, size in (("cuda", 1), (DEVICE, -1)):
        with pytest.raises(ferrule.InvalidArgument, match="reserve_pinned"):
            comm.reserve_pinned(device, size)

    comm.all_reduce(read_only, out=(out := Array(0 * ones, stream, strides=(8, 4))))
    return out.values.tolist()


def test_bad_device_arrays_and_streams_are_refused_by_name(cluster):
    assert cluster.run(1, refusals) == [[[1, 1], [1, 1]]]


def leaving(comm):
    inbox = np.zeros(4, np.float32)
    with pytest.raises(ferrule.Timeout):
        comm.receive(inbox, 0, timeout=0.01)
    comm.barrier()
    with pytest.raises(ferrule.Timeout):
        comm.receive(inbox, 0, timeout=0.01, leave_on_failure=True)
    with pytest.raises(ferrule.OutcomeUnknown, match="left the group after a failure: receive"):
        comm.barrier()
    return True


def test_a_peer_leaves_on_a_failure_only_if_asked(cluster):
    assert cluster.run(1, leaving) == [True]
