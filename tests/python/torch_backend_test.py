"""The `torch.distributed` backend, where PyTorch's own suite does not reach."""

import json
import os
import signal
import socket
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

AN_HOUR = timedelta(hours=1)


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

    with pytest.raises(ferrule.Error, match="sparse"):
        dist.all_reduce(torch.ones(2).to_sparse() if rank == 0 else torch.ones(2))
    with pytest.raises(ferrule.Mismatch, match="int32"):
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 0 else torch.float32))

    with pytest.raises(ferrule.Error, match="float8"):
        wrong = torch.float8_e5m2 if rank == 0 else torch.float32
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

    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, torch.tensor([rank]), (rank + 1) % 3),
            dist.P2POp(dist.irecv, before := torch.tensor([-1]), (rank - 1) % 3),
        ]
    )
    assert all(work.wait() for work in works) and before == (rank - 1) % 3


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
    "script", [BLOCKED_AT_EXIT, CALLBACKS_BLOCKED_AT_EXIT], ids=["daemon", "callbacks"]
)
def test_exit_does_not_wait_for_a_thread_in_a_call(cluster, tmp_path, script):
    store = f"file://{tmp_path}/store"
    other = cluster.spawn(bystander, store, tmp_path, script)
    subprocess.run([sys.executable, "-c", script, store], check=True, timeout=60)
    (tmp_path / "gone").touch()
    other.result()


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


def on_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    dist.all_reduce(total := torch.tensor([rank]), group=mesh.get_group("rows"))
    assert total == [2, 4, 2, 4][rank] and dist.get_backend(mesh.get_group("rows")) == "ferrule"
    whole = torch.arange(16.0).view(4, 4)
    spread = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert torch.equal((spread @ spread).full_tensor(), whole @ whole)
    with pytest.raises(ferrule.InvalidArgument, match="DTensor"):
        dist.group.WORLD._group.communicator.all_reduce(spread)


def test_device_mesh_and_dtensor(cluster):
    cluster.run_torch(4, on_a_mesh)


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


def through_the_environment(rank, port):
    os.environ |= {
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "FERRULE_MASTER": "127.0.0.1:1",
    }
    for _ in range(2):
        dist.init_process_group("FERRULE")
        dist.all_gather_object(ranks := [None, None], rank)
        assert ranks == [0, 1]
        dist.destroy_process_group()


def test_env_works_twice_on_a_store_that_an_earlier_launch_left_behind(cluster):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with ferrule.Master("127.0.0.1:0") as dead:
        key = "default_pg/0//cpu//ferrule/master"
        store.set(key, json.dumps([socket.gethostname(), dead.address, {"secret": "a" * 32}]))
    ranks = [cluster.spawn(through_the_environment, rank, store.port) for rank in (1, 0)]
    assert [rank.result() for rank in ranks] == [None, None]
    assert not store.check([key])


def told_of_a_master_on_the_loopback_of_another_host():
    store = dist.HashStore()
    with ferrule.Master("127.0.0.1:0") as dead:
        store.set("0//cpu//ferrule/master", json.dumps(["elsewhere", dead.address, {}]))
    with pytest.raises(ferrule.Unreachable) as caught:
        dist.init_process_group(
            "ferrule", store=store, rank=1, world_size=2, pg_options={"connect_timeout": 0.1}
        )
    return str(caught.value)


def test_a_master_that_another_host_put_on_loopback_gets_a_hint(cluster):
    error = cluster.spawn(told_of_a_master_on_the_loopback_of_another_host).result()
    assert "of elsewhere; set FERRULE_SOCKET_IFNAME" in error
