"""The `torch.distributed` backend, where it does more than Gloo, or fails in its own way."""

import os
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import die, eventually
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch_tensors_test import DEVICES

import ferrule
from ferrule.torch._backend import CAN_DERIVE_BACKEND

AN_HOUR = timedelta(hours=1)


def backend_of(group, device="cpu"):
    return group._get_backend(torch.device(device))


def odd_tensors(rank, device):
    torch.set_default_device(device)
    grid = torch.arange(12.0).view(3, 4) * (rank + 1)
    dist.all_reduce(grid[:, ::2].T)
    assert grid[1].tolist() == [24, 5 * (rank + 1), 36, 7 * (rank + 1)]
    dist.all_reduce(flags := torch.tensor([rank == 0, False]))
    assert flags.view(torch.uint8).tolist() == [1, 0]
    dist.all_reduce(scaled := torch.ones(2), dist._make_nccl_premul_sum(0.5))
    assert scaled.tolist() == [1.5, 1.5]
    dist.broadcast(small := torch.full((3,), rank).to(torch.float8_e4m3fn), 2)
    assert small.float().tolist() == [2, 2, 2]

    parts = [torch.empty(count) for count in range(3)]
    dist.all_gather(parts, torch.full((rank,), float(rank)))
    assert torch.cat(parts).tolist() == [1, 2, 2]
    dist.reduce_scatter(own := torch.empty(rank), parts, dist.ReduceOp.AVG)
    assert own.tolist() == [rank] * rank
    dist.all_to_all(got := [torch.empty(rank) for _ in range(3)], parts)
    assert torch.cat(got).tolist() == [rank] * 3 * rank
    rows = torch.arange(3.0) + 10 * rank
    dist.all_to_all_single(rows, rows, *([[1, 1, 1]] * 2 if rank == 0 else []))
    assert rows.tolist() == [rank, 10 + rank, 20 + rank]

    for kind in (torch.float8_e4m3fn, torch.float8_e5m2):
        # Rounded after each addition, this would stay at 16.
        dist.all_reduce(sum_ := torch.full((3,), 16 if rank == 0 else 1.0).to(kind))
        assert sum_.float().tolist() == [torch.tensor(18.0).to(kind).item()] * 3
        dist.reduce_scatter_tensor(mean := sum_[:1].clone(), sum_, dist.ReduceOp.AVG)
        assert mean.item() == sum_[0].item()
    dist.all_reduce(sparse := torch.eye(3)[rank].mul(6).to_sparse(), dist.ReduceOp.AVG)
    assert sparse.to_dense().tolist() == [2, 2, 2]

    with pytest.raises(ferrule.Mismatch, match=r"sparse all_reduce.*\(\d,\).*global rank"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())
    with pytest.raises(ferrule.InvalidArgument, match="max is not defined on sparse"):
        dist.all_reduce(torch.ones(2).to_sparse(), dist.ReduceOp.MAX)
    with pytest.raises(ferrule.InvalidArgument, match="one tensor of each rank, not 2"):
        dist.group.WORLD.allreduce([torch.ones(1), torch.ones(1)])
    spread = distribute_tensor(torch.ones(3), init_device_mesh(device, (3,)), [Shard(0)])
    with pytest.raises(ferrule.InvalidArgument, match="DTensor"):
        backend_of(dist.group.WORLD)._group.communicator.all_reduce(spread)
    with pytest.raises(ferrule.Mismatch, match="int32"):
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 0 else torch.float32))

    with pytest.raises(ferrule.Error, match="float4"):
        wrong = torch.float4_e2m1fn_x2 if rank == 0 else torch.float32
        dist.group.WORLD.allreduce_coalesced([torch.empty(0), torch.empty(0, dtype=wrong)]).wait()

    # Calls on the same memory run one behind the other, also if nobody waits for them.
    values = torch.ones(1 << 20)
    dist.all_reduce(values, async_op=True)
    dist.all_reduce(values[1:], async_op=True)
    future = dist.all_reduce(values, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0][:2].tolist()).wait() == [9, 27]

    blocking = dist.AllreduceOptions()
    blocking.asyncOp = False
    work = dist.group.WORLD.allreduce([torch.ones(1)], blocking)
    assert work.result()[0] == work.get_future().wait()[0] == 3

    # Views that interleave do not wait for each other, and those that overlap do.
    grid = torch.full((3, 4), float(rank))
    before, behind = (rank - 1) % 3, (rank + 1) % 3
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, grid[1:, 0], before),
            dist.P2POp(dist.irecv, grid[1:, 1], before),
            dist.P2POp(dist.isend, grid[1:, 2], behind),
            dist.P2POp(dist.isend, grid[0, 2:], behind),
        ]
    )
    dist.all_reduce(grid[2, 1:3])
    assert all(work.wait() for work in works)
    assert grid.tolist() == [[rank] * 4, [before, before, rank, rank], [before, 3, 3, rank]]


@pytest.mark.parametrize("device", DEVICES)
def test_any_tensor_gets_the_right_answer(cluster, device):
    # Without `restore`, the call after a refused one can be interrupted.
    cluster.run_torch(3, odd_tensors, device, pg_options={"restore": True})


BLOCKED_AT_EXIT = """
import sys, threading, torch, torch.distributed as dist
from support import eventually
dist.init_process_group("ferrule", sys.argv[1], rank=1, world_size=2)
thread = threading.Thread(target=dist.all_reduce, args=(torch.ones(1),), daemon=True)
thread.start()
eventually(lambda: sys._current_frames()[thread.ident].f_code.co_name == "conclude")
"""


# The daemon is woken, and is slow to end. The last handler sees whether it had the time.
SLOW_TO_END = """
import atexit, os, threading, time
atexit.register(lambda: thread.is_alive() and os._exit(1))
threading.excepthook = lambda _: time.sleep(0.1)
"""

NEVER_ENDING = """
import threading
threading.excepthook = lambda _: threading.Event().wait()
"""

RECEIVING_AT_EXIT = """
import sys, threading, traceback, torch, torch.distributed as dist
from support import eventually
dist.init_process_group("ferrule", sys.argv[1], rank=1, world_size=2)
thread = threading.Thread(target=dist.recv, args=(torch.empty(1), 0), daemon=True)
thread.start()
stack = lambda: traceback.extract_stack(sys._current_frames()[thread.ident])
eventually(lambda: "is_ready" in [frame.name for frame in stack()])
"""


# Whichever group is closed first, its callback is waiting for the other.
CALLBACKS_BLOCKED_AT_EXIT = """
import sys, threading, torch, torch.distributed as dist
dist.init_process_group("ferrule", sys.argv[1], rank=1, world_size=2)
groups = [dist.group.WORLD, dist.new_group()]
waiting = threading.Barrier(3)
def wait_on(group):
    work = dist.irecv(torch.empty(1), 0, group, tag=1)
    waiting.wait()
    work.wait()
for group, other in (groups, groups[::-1]):
    dist.irecv(torch.empty(1), 0, group).get_future().then(lambda _, other=other: wait_on(other))
dist.barrier()
waiting.wait()
"""


def bystander(store, folder, script):
    dist.init_process_group("ferrule", store, rank=0, world_size=2)
    if script == CALLBACKS_BLOCKED_AT_EXIT:
        groups = [dist.group.WORLD, dist.new_group()]
        dist.barrier()
        for group in groups:
            dist.isend(torch.empty(1), 1, group)
    eventually((folder / "gone").exists)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(BLOCKED_AT_EXIT, id="daemon"),
        pytest.param(NEVER_ENDING + BLOCKED_AT_EXIT, id="living_on"),
        pytest.param(SLOW_TO_END + BLOCKED_AT_EXIT, id="waking"),
        pytest.param(SLOW_TO_END + RECEIVING_AT_EXIT, id="receiving"),
        pytest.param(SLOW_TO_END + RECEIVING_AT_EXIT + "dist.destroy_process_group()", id="closed"),
        pytest.param(CALLBACKS_BLOCKED_AT_EXIT, id="callbacks"),
    ],
)
def test_exit_does_not_wait_for_a_thread_in_a_call(cluster, tmp_path, script):
    store = f"file://{tmp_path}/store"
    other = cluster.spawn(bystander, store, tmp_path, script)
    subprocess.run([sys.executable, "-c", script, store], check=True, timeout=60)
    (tmp_path / "gone").touch()
    other.result()


LEAVING_CALLS_BEHIND = """
import sys, torch, torch.distributed as dist, ferrule.torch
dist.init_process_group("ferrule", sys.argv[1], rank=1, world_size=2)
dist.irecv(torch.empty(1), 0)
dist.all_reduce(torch.ones(1), async_op=True)
heavy = {"sympy", "torch._dynamo", "torch.distributed.fsdp"} & set(sys.modules)
dist.isend(torch.tensor(len(heavy)), 0)
"""


def late_partner(store):
    dist.init_process_group("ferrule", store, rank=0, world_size=2)
    dist.recv(heavy_modules := torch.tensor(-1), 1)
    dist.all_reduce(total := torch.ones(1))
    return heavy_modules.item(), total.item()


def test_a_lone_script_imports_nothing_heavy_and_completes_its_calls_at_exit(cluster, tmp_path):
    store = f"file://{tmp_path}/store"
    other = cluster.spawn(late_partner, store)
    subprocess.run([sys.executable, "-c", LEAVING_CALLS_BEHIND, store], check=True, timeout=60)
    assert other.result() == (0, 2)


def preempted(rank, folder):
    if rank == 1:
        return eventually((folder / "left").exists)

    def leave(*_):
        dist.group.WORLD.abort()
        (folder / "left").touch()

    work = dist.barrier(async_op=True)
    signal.signal(signal.SIGALRM, leave)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(ferrule.OutcomeUnknown):
        work.wait()


def test_a_signal_handler_can_end_the_group_inside_a_wait(cluster, tmp_path):
    cluster.run_torch(2, preempted, tmp_path)


def preempted_in_a_message(rank, folder, call):
    group = dist.new_group()
    if rank == 1:
        return eventually((folder / "left").exists)

    def leave(*_):
        dist.destroy_process_group(group)
        (folder / "left").touch()

    work = call(torch.empty(1), 1, group)
    signal.signal(signal.SIGALRM, leave)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(ferrule.Error):
        work.wait()


@pytest.mark.parametrize("call", [dist.isend, dist.irecv], ids=["send", "receive"])
def test_a_signal_handler_can_destroy_the_group_inside_a_message(cluster, tmp_path, call):
    cluster.run_torch(2, preempted_in_a_message, tmp_path, call)


def with_a_late_receiver(rank):
    """The send stays unmatched through a broadcast of its tensor, and the end of its group."""
    group, tensor = dist.new_group(), torch.full((2**18,), rank + 1.0)
    if rank == 0:
        work = dist.isend(tensor, 1, group)
        dist.broadcast(tensor, 0, group)
        dist.destroy_process_group(group)
        dist.barrier()
        return work.wait()
    dist.broadcast(tensor, 0, group)
    dist.barrier()
    dist.recv(received := torch.empty_like(tensor), 0, group)
    return bool(tensor.eq(1).all() and received.eq(1).all())


@pytest.mark.parametrize("backend", ["gloo", "ferrule"])
def test_a_send_waits_for_a_late_receiver(cluster, backend):
    assert cluster.run_torch(2, with_a_late_receiver, backend=backend) == [True, True]


def without_cuda(rank):
    def refuse():
        raise AssertionError("CUDA is initialised")

    torch.cuda.is_available, torch.cuda._lazy_init = lambda: True, refuse
    dist.all_reduce(strided := torch.ones(2, 2)[:, 0], async_op=True).get_future().wait()
    dist.all_gather(parts := [torch.empty(2), torch.empty(2)], strided)
    dist.all_reduce(sparse := torch.ones(1).to_sparse())
    return torch.cat([*parts, sparse.to_dense()]).tolist()


def test_calls_on_the_cpu_leave_cuda_alone(cluster):
    assert cluster.run_torch(2, without_cuda) == [[2] * 5] * 2


def under_mixed_names(rank, folder):
    for index, name in enumerate(["cpu:ferrule", "cpu:gloo,cuda:ferrule", "cpu:ferrule,cuda:gloo"]):
        dist.init_process_group(name, f"file://{folder}/{index}", rank=rank, world_size=2)
        for group in (dist.group.WORLD, dist.new_group()):
            dist.all_reduce(total := torch.ones(1), group=group)
            served = {str(each): backend_of(group, each).name() for each in group._device_types}
            asked = dict(part.split(":") for part in name.split(","))
            assert total == 2 and (group.name() == "ferrule" or len(asked) > 1)
            assert served == (asked if CAN_DERIVE_BACKEND else dict.fromkeys(asked, "ferrule"))
        dist.destroy_process_group()
    return True


def test_it_has_a_place_in_mixed_names(cluster, tmp_path):
    ranks = [cluster.spawn(under_mixed_names, rank, tmp_path) for rank in range(2)]
    assert all(rank.result() for rank in ranks)


def losing(rank, victim, fault, folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
    dist.barrier()
    (folder / str(rank)).touch()
    if rank == victim:
        eventually(lambda: len(list(folder.glob("?"))) == 3)
        os.kill(os.getpid(), fault)
    with pytest.raises(RuntimeError, match=f"global rank {victim} on"):
        model(torch.ones(512)).sum().backward()
    with pytest.raises(ferrule.PeerLost, match=f"global rank {victim} on"):
        dist.all_reduce(torch.ones(1))
    return True


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_peer_is_an_exception_that_names_it(cluster, tmp_path, victim, fault):
    # Only a frozen peer may be found by its silence.
    options = {"peer_timeout": 3 if fault == signal.SIGSTOP else 3600}
    ranks = cluster.spawn_torch(
        3, losing, victim, fault, tmp_path, timeout=AN_HOUR, pg_options=options
    )
    assert ranks[1].result() and ranks[2 - victim].result()


def evicted(rank):
    group = dist.group.WORLD.split_group([0, 1, 2], group_name="master")
    if rank == 2:
        work = group.recv([torch.empty(1)], 0, 0)
    dist.barrier()
    if rank == 2:
        with pytest.raises(ferrule.OutcomeUnknown, match="group master.*evicted"):
            work.wait()
    else:
        group.set_timeout(timedelta(seconds=1))
        with pytest.raises(ferrule.Error, match="global rank 2"):
            group.barrier().wait()
    dist.barrier()
    group.shutdown()


def test_an_eviction_is_not_taken_for_the_loss_of_the_master(cluster):
    cluster.run_torch(3, evicted)


def absent(rank, folder):
    group, pair = dist.new_group(timeout=AN_HOUR), dist.new_group([0, 1])
    dist.barrier()
    if rank == 2:
        return eventually(lambda: len(list(folder.glob("?"))) == 2)
    work = dist.barrier(group, async_op=True)
    with pytest.raises(ferrule.Timeout, match="goes on"):
        work.wait(timedelta(milliseconds=20))
    assert not work.is_completed()
    dist.barrier(pair)
    pair.set_timeout(timedelta(milliseconds=50))
    with pytest.raises(ferrule.Timeout, match="no matching send"):
        dist.recv(torch.empty(1), 1 - rank, pair)
    pair.set_timeout(AN_HOUR)
    dist.barrier(pair)
    # The receive that timed out is gone, and does not take this message.
    (dist.recv if rank else dist.send)(value := torch.tensor([rank + 5]), 1 - rank, pair)
    assert value == 5
    with pytest.raises(ferrule.Timeout, match=r"Rank 2 failed to pass .* \(global rank 2 on"):
        dist.group.WORLD.monitored_barrier(timedelta(seconds=1))
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    with pytest.raises(ferrule.Error, match="global rank 2"):
        dist.all_reduce(torch.ones(1))
    group.abort()
    with pytest.raises(ferrule.Error):
        work.wait()
    (folder / str(rank)).touch()


def test_timeouts(cluster, tmp_path):
    cluster.run_torch(3, absent, tmp_path)


def outliving(rank, folder):
    dist.barrier()
    if rank < 2:
        dist.destroy_process_group()
        (folder / str(rank)).touch()
        eventually(lambda: (folder / "done").exists())
        die()
    eventually(lambda: (folder / "0").exists() and (folder / "1").exists())
    value = torch.tensor([rank])
    dist.send(value, 3) if rank == 2 else dist.recv(value, 2)
    if rank == 3:
        (folder / "done").touch()
    return value.item()


def test_ranks_hold_after_others_have_left(cluster, tmp_path):
    assert cluster.run_torch(4, outliving, tmp_path) == [None, None, 2, 2]
