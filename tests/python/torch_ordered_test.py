"""The backend's stream-ordered calls, with the mock driver's streams in the place of PyTorch's."""

import logging
import os
import threading
import weakref
from datetime import timedelta

import mock_cuda
import mock_torch_cuda as gpu
import pytest
import torch
import torch.distributed as dist
from mock_torch_cuda import cuda, current_stream, read
from support import die, eventually

import ferrule
from ferrule.torch._backend import CAN_DERIVE_BACKEND
from ferrule.torch._stream_order import is_wanted

pytestmark = [
    mock_cuda.needs_mock,
    pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="the real driver is in the way"),
]

MOMENT = timedelta(milliseconds=50)


def _on_the_mock(rank, body, traps, *arguments):
    os.environ["MOCK_CUDA_TRAPS"] = traps
    gpu.install()
    result = body(rank, *arguments)
    assert mock_cuda.devices_with_contexts() == [mock_cuda.DEVICE]
    return result


def run(cluster, size, body, *arguments, traps="", ordered=True):
    options = {"stream_ordered": ordered}
    return cluster.run_torch(size, _on_the_mock, body, traps, *arguments, pg_options=options)


def full(value, count=4):
    return cuda(torch.full((count,), float(value)))


def side_streams_are_idle():
    return all(stream.query() for _, stream in gpu.recorded)


def be_late(rank):
    """Rank 1 stays here until rank 0 calls `let_in`."""
    if rank == 1:
        dist.recv(torch.empty(1), 0, tag=99)


def let_in():
    dist.send(torch.empty(1), 1, tag=99)


def every_call(rank, is_async):
    def own(*shape, dtype=torch.float32):
        return cuda((torch.arange(torch.Size(shape).numel()).view(shape) + rank).to(dtype))

    def after(call, written, *arguments):
        if work := call(written, *arguments, async_op=is_async):
            work.wait()
        seen.append([read(each) for each in (written if type(written) is list else [written])])

    seen, three = [], lambda: [own(4) for _ in range(3)]
    after(dist.all_reduce, own(50_000))
    after(dist.all_reduce, own(3, 4).T, dist.ReduceOp.AVG)
    after(dist.all_reduce, own(4, dtype=torch.float8_e4m3fn))
    after(dist.all_reduce, own(4, dtype=torch.bool))
    after(dist.all_reduce, own(4), dist._make_nccl_premul_sum(0.5))
    factor = own(1)
    current_stream().synchronize()  # The host reads it on the blocking path.
    after(dist.all_reduce, own(4), dist._make_nccl_premul_sum(factor))
    after(dist.broadcast, own(3, 4).T, 1)
    after(dist.reduce, own(4), 2)
    after(dist.all_gather, three(), own(4))
    after(dist.all_gather_into_tensor, whole := own(12), whole[4 * rank :][:4])
    after(dist.reduce_scatter, own(4), three())
    after(dist.reduce_scatter_tensor, own(4), own(12))
    after(dist.all_to_all_single, rows := own(3, 2), rows)
    after(dist.all_to_all, three(), three())
    after(dist.scatter, own(4), three() if rank == 0 else None, 0)
    dist.gather(own(4), parts := three() if rank == 0 else [], 0)
    pair = [own(4), own(2, 3).T]
    with dist._coalescing_manager(async_ops=is_async) as manager:
        [dist.all_reduce(each) for each in pair]
    manager.wait()
    return seen, [read(each) for each in parts + pair]


def in_both_forms(rank):
    return every_call(rank, False), every_call(rank, True)


def test_every_collective_gives_what_the_blocking_path_gives(cluster):
    blocking = run(cluster, 3, in_both_forms, ordered=False)
    assert blocking[0][0][0][0] == [[3.0 * index + 3 for index in range(50_000)]]
    assert run(cluster, 3, in_both_forms) == blocking
    assert run(cluster, 3, in_both_forms, traps="one_queue,blocking_calls") == blocking


def ahead_of_a_late_peer(rank):
    be_late(rank)
    tensor, other, compute = full(1), gpu.Stream(), current_stream()
    prefetch = dist.all_reduce(tensor, async_op=True)
    [side] = [stream for address, stream in gpu.recorded if address == tensor.data_ptr()]
    assert side is not compute and read(full(7)) == [7] * 4  # Compute overlaps with it.
    with gpu.on(other):
        dist.all_reduce(tensor[::2])  # It follows the first, though on another stream.
        dist.all_reduce(temporary := gpu.empty([4], torch.float32))
        gone = weakref.ref(temporary.untyped_storage())  # The allocator gets it back at once.
        del temporary
        assert gone() is None
    last = dist.all_reduce(tensor, async_op=True)
    future = last.get_future()
    assert future.done() and prefetch.wait()
    if rank == 0:
        assert not (prefetch.is_completed() or compute.query() or other.query())
        with pytest.raises(ferrule.Timeout, match="goes on"):
            last.wait(MOMENT)
        let_in()
    with gpu.on(gpu.Stream()):
        seen = read(gpu.wait_for(future)[0])
    eventually(last.is_completed)

    dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    group = dist.group.WORLD._get_backend(torch.device("cpu"))._group
    assert not group._unfinished()
    return seen, tensor.tolist()


def test_only_streams_wait_for_a_late_peer_and_for_earlier_calls_on_a_tensor(cluster):
    assert run(cluster, 2, ahead_of_a_late_peer) == [([8, 4, 8, 4], [16, 8, 16, 8])] * 2


def beside_other_calls(rank, master):
    """Blocking calls, on the host or in the plain API, between ordered ones."""
    tensor, host, order = full(1), torch.ones(1), []
    be_late(rank)
    future = dist.all_reduce(host, async_op=True).get_future()
    future = future.then(lambda _: dist.all_reduce(tensor[:2]))
    work = dist.all_reduce(tensor, dist._make_nccl_premul_sum(3.0), async_op=True)
    if rank == 0:
        let_in()
    future.wait(), work.wait()
    order.append(read(tensor))
    with ferrule.Communicator.join(master, min_peers=2, port=0) as comm:
        dist.all_reduce(tensor)
        comm.all_reduce(tensor)
    dist.all_reduce(sparse := torch.ones(2).to_sparse())
    return order + [tensor.tolist(), host.tolist(), sparse.to_dense().tolist()]


def test_ordered_calls_keep_their_place_among_blocking_ones(cluster):
    expected = [[12, 12, 6, 6], [48, 48, 24, 24], [2], [2, 2]]
    assert run(cluster, 2, beside_other_calls, cluster.address) == [expected] * 2


def compiled_and_profiled(rank):
    """Compiled code waits by the tensor, and the profiler has a thread of the group's wait."""
    calls, tensor = torch.ops._c10d_functional, full(1)
    with torch.autograd.profiler.profile() as profile:
        be_late(rank)
        calls.wait_tensor(calls.all_reduce_(tensor, "sum", dist.group.WORLD.group_name))
        if rank == 0:
            assert not current_stream().query()
            let_in()
        seen = read(tensor)
        dist.barrier()
    assert "ferrule:all_reduce" in {event.name for event in profile.function_events}
    return seen


def test_functional_collectives_and_the_profiler_do_not_block(cluster):
    assert run(cluster, 2, compiled_and_profiled) == [[2] * 4] * 2


def batch(rank):
    other, got = 1 - rank, cuda(torch.zeros(2, 2)).T
    operations = [dist.P2POp(dist.irecv, got, other), dist.P2POp(dist.isend, full(rank), other)]
    works = dist.batch_isend_irecv(operations)
    assert len(works) == (1 if CAN_DERIVE_BACKEND else 2)
    [work.wait() for work in works]
    on_host = [dist.P2POp(kind, torch.ones(1), other) for kind in (dist.irecv, dist.isend)]
    assert [work.wait() for work in dist.batch_isend_irecv(on_host)] == [True, True]
    return read(got)


def test_a_batch_of_messages_runs_side_by_side(cluster):
    traps = "one_queue,blocking_calls" if CAN_DERIVE_BACKEND else ""
    assert run(cluster, 2, batch, traps=traps) == [[[1, 1]] * 2, [[0, 0]] * 2]


def in_a_stream_batch(rank):
    tensor = cuda(torch.ones(2, 2)).T
    with ferrule.stream_batch(), pytest.raises(ferrule.InvalidArgument, match="stream_batch"):
        dist.all_reduce(tensor)
    dist.all_reduce(tensor)
    return read(tensor)


def test_a_call_in_a_batch_of_the_plain_api_is_refused(cluster):
    assert run(cluster, 2, in_a_stream_batch) == [[[2, 2]] * 2] * 2


def messages_to_the_end(rank):
    other, got = 1 - rank, [full(-1) for _ in range(4)]
    works = [dist.irecv(each, other, tag=tag) for each, tag in zip(got, (1, 2, 2), strict=False)]
    for value, tag in ((20, 2), (21, 2), (10, 1)):
        dist.send(full(value + rank), other, tag=tag)
    [work.wait() for work in works]
    sending = dist.isend(full(rank), other)
    assert dist.recv(got[3]) == other and sending.wait()
    assert [read(each)[0] - other for each in got] == [10, 20, 21, 0]

    # The end of a group gives up a receive that nothing waits for, but not one that has returned.
    group = dist.new_group(pg_options={"stream_ordered": True})
    be_late(rank)
    if rank == 0:
        dist.irecv(full(0), 1, group, tag=3)
        dist.recv(got[0], 1, group)
        let_in()
        dist.destroy_process_group(group)
    else:
        dist.send(full(5), 0, group)
    dist.barrier()
    eventually(side_streams_are_idle)
    return got[0].tolist()


def test_single_messages_hold_no_others_up(cluster):
    assert run(cluster, 2, messages_to_the_end) == [[5] * 4, [10] * 4]


def after_a_loss(rank, noticed_by):
    group = dist.new_group(pg_options={"stream_ordered": True})
    if rank == 2:
        [dist.recv(torch.empty(1), source) for source in (0, 1)]
        die()
    unmatched = dist.irecv(full(0), 1 - rank, group)
    work = dist.all_reduce(tensor := full(1), group=group, async_op=True)
    work.wait()
    dist.all_reduce(tensor[::2], group=group)
    dist.isend(torch.empty(1), 2)
    current_stream().synchronize()
    notice = {
        "call": lambda: dist.all_reduce(tensor, group=group),
        "host call": lambda: dist.all_reduce(torch.ones(1), group=group),
        "wait": unmatched.wait,
        "query": work.is_completed,
        "barrier": lambda: dist.barrier(group),
        "destroy": lambda: dist.destroy_process_group(group),
    }[noticed_by[rank]]
    with pytest.raises(ferrule.PeerLost, match="global rank 2"):
        notice()
    eventually(side_streams_are_idle)
    if noticed_by[rank] != "destroy":
        with pytest.raises(ferrule.PeerLost, match="global rank 2"):
            dist.all_reduce(tensor, group=group)
    return True


@pytest.mark.parametrize("by", [("call", "wait"), ("query", "barrier"), ("host call", "destroy")])
def test_a_lost_peer_releases_the_streams_and_is_raised_next(cluster, by):
    assert run(cluster, 3, after_a_loss, by) == [True, True, None]


def mismatch(rank):
    dist.all_reduce(full(1, 4 + rank), async_op=True)
    eventually(side_streams_are_idle)
    for _ in range(2):
        with pytest.raises(ferrule.Mismatch, match="5 x float32"):
            dist.all_reduce(full(1))
    return True


def test_any_failure_breaks_the_group(cluster):
    assert run(cluster, 2, mismatch) == [True, True]


def unanswered(rank):
    group = dist.new_group(pg_options={"stream_ordered": True})
    be_late(rank)
    if rank == 0:
        group._get_backend(torch.device("cpu")).set_timeout(MOMENT)
        dist.irecv(full(0), 1, group)
        eventually(side_streams_are_idle)
        with pytest.raises(ferrule.Timeout, match="receive"):
            dist.barrier(group)
        let_in()
    return True


def test_a_message_that_never_comes_releases_its_stream_at_the_timeout(cluster):
    assert run(cluster, 2, unanswered) == [True, True]


def aborting(rank):
    group, logged = dist.new_group(pg_options={"stream_ordered": True}), []
    logging.getLogger("ferrule").addFilter(lambda record: logged.append(record.getMessage()))
    be_late(rank)
    if rank == 0:
        dist.recv(full(0), 1, group)
        work = dist.all_reduce(full(1), group=group, async_op=True)
        work.wait()
        assert not current_stream().query()
        group.abort()
        current_stream().synchronize()
        with pytest.raises(ferrule.OutcomeUnknown, match="aborted"):
            work.wait()
        let_in()
    return ["aborted" in line for line in logged]


def test_an_abort_releases_the_streams(cluster):
    assert run(cluster, 2, aborting) == [[True], []]


def copying_back(rank):
    tensor, busy = cuda(torch.ones(2, 3)).T, threading.Event()
    be_late(rank)
    work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future()
    current_stream().launch(busy.wait)
    if rank == 0:
        let_in()
    future.wait()
    seen = tensor.tolist()
    busy.set()
    current_stream().synchronize()
    return seen


def test_the_blocking_path_waits_for_its_own_copies_alone(cluster):
    assert run(cluster, 2, copying_back, ordered=False) == [[[2, 2]] * 3] * 2


def dropping_a_future(rank):
    if rank == 1:
        be_late(rank)
        dist.all_reduce(full(1))
        return []
    # Through PyTorch's C++, the program would get another Python object than the group holds.
    backend, devices = dist.group.WORLD._get_backend(torch.device("cpu")), []
    future = backend.allreduce([full(1)]).get_future()
    weakref.finalize(future, lambda: devices.append(gpu.current_device()))
    del future
    let_in()
    eventually(lambda: devices)
    return devices


def test_a_thread_of_the_group_destroys_a_future_on_the_device_of_its_tensors(cluster):
    assert run(cluster, 2, dropping_a_future, ordered=False) == [[gpu.DEVICE], []]


def test_the_option_goes_before_the_variable(monkeypatch):
    monkeypatch.delenv("FERRULE_STREAM_ORDERED", raising=False)
    assert not is_wanted(None, False) and is_wanted(True, False)
    monkeypatch.setenv("FERRULE_STREAM_ORDERED", " On ")
    assert is_wanted(None, False) and not is_wanted(False, False) and not is_wanted(None, True)
    with pytest.raises(ferrule.InvalidArgument, match="does not go with `restore`"):
        is_wanted(True, True)
    monkeypatch.setenv("FERRULE_STREAM_ORDERED", "maybe")
    with pytest.raises(ferrule.InvalidArgument, match="FERRULE_STREAM_ORDERED is 'maybe'"):
        is_wanted(None, False)
