"""Calls that resume, and arrays that the peers of a host share."""

import contextlib
import gc
import os
import socket
import threading

import numpy as np
import pytest
from support import HAS_TORCH, die, eventually

import ferrule

needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="PyTorch is not installed")
COUNT = 24 << 20


def die_midway(comm):
    """Once this peer has sent a part of the call that it makes next."""
    goal = sum(comm.statistics().bytes_sent) + COUNT

    def watch():
        while sum(comm.statistics().bytes_sent) < goal:
            pass
        die()

    threading.Thread(target=watch).start()


def until_a_death_is_midway(attempt):
    """A busy machine can let the call end before the dying peer gets to its death."""
    assert any(attempt(turn) for turn in range(8))


def averaging(comm):
    values = np.full(COUNT, comm.rank + 1, np.float32)
    if comm.rank == 2:
        die_midway(comm)
    report = comm.all_reduce(values, "avg", on_peer_loss=" Resume\n")
    if comm.rank == 2:
        die()
    assert sum(part.count for part in report.ranges) == COUNT
    for part in report.ranges:
        mean = np.mean([int(peer.name[-1]) + 1 for peer in part.contributors])
        assert (values[part.offset : part.offset + part.count] == mean).all()
    return report.ranges


def test_survivors_report_the_same_ranges(cluster):
    def attempt(turn):
        one, other, _ = cluster.run(3, averaging, group=str(turn))
        assert one == other
        return {len(part.contributors) for part in one} == {2, 3}

    until_a_death_is_midway(attempt)


def sharing(comm):
    values = ferrule.shared_array((512, 512), "f8")
    assert values.shape == (512, 512) and not values.any()
    rows = values[256:]
    del values
    gc.collect()
    rows += comm.rank + 1
    assert comm.all_reduce(rows).ranges == ()
    assert (rows == 3).all()
    # The call is too small to be read in any other way than through a mapping.
    assert comm.statistics().single_copy_bytes == rows.nbytes
    with pytest.raises(ferrule.InvalidArgument, match="only all_reduce can resume"):
        comm.broadcast(rows, 0, on_peer_loss="resume")


def test_a_shared_array_is_read_where_it_lies(cluster):
    cluster.run(2, sharing)


def test_a_shared_array_has_any_shape_and_refuses_nonsense():
    assert ferrule.shared_array(np.int64(3)).dtype == np.float32
    assert ferrule.shared_array([], int).shape == ()
    assert ferrule.shared_array((0, 2)).shape == (0, 2)
    for arguments in [(-1,), ((-2, -2),), (1.5,), ("3",), (2**70,), (3, object)]:
        with pytest.raises(ferrule.InvalidArgument):
            ferrule.shared_array(*arguments)
    with pytest.raises(ferrule.ResourceError, match="cannot allocate"):
        ferrule.shared_array(2**50)


def sharing_a_tensor(comm):
    import torch

    from ferrule.torch import shared_tensor

    assert shared_tensor((0, 3)).shape == (0, 3)
    values = shared_tensor(torch.Size([1024, 512]), torch.bfloat16).add_(comm.rank + 1)
    comm.all_reduce(values)
    assert values.eq(3).all() and comm.statistics().single_copy_bytes == values.nbytes


@needs_torch
def test_a_shared_tensor_is_read_where_it_lies(cluster):
    cluster.run(2, sharing_a_tensor)


def cut_accepted_connections():
    sockets = []
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                sockets.append(socket.socket(fileno=os.dup(number)))
    is_listening = socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    own = {each.getsockname() for each in sockets if each.getsockopt(*is_listening)}
    links = [s for s in sockets if s.getsockname() in own and not s.getsockopt(*is_listening)]
    assert links
    for link in links:
        link.shutdown(socket.SHUT_RDWR)


def losing_a_link(rank, folder):
    import torch
    import torch.distributed as dist

    dist.all_reduce(torch.ones(1 << 20))
    values = torch.full((1 << 20,), rank + 1.0)
    if rank == 0:
        eventually((folder / "cut").exists)
    work = dist.all_reduce(values, async_op=True)
    if rank == 1:
        cut_accepted_connections()
        (folder / "cut").touch()
    work.wait()
    assert values.eq(3).all()


@needs_torch
def test_the_torch_backend_outlives_a_link_without_restore(cluster, tmp_path):
    cluster.run_torch(2, losing_a_link, tmp_path, pg_options={"transport": "tcp"})


def with_restore_on_one_rank(store, rank):
    import torch
    import torch.distributed as dist

    options = {"restore": rank == 0}
    dist.init_process_group("ferrule", store, rank=rank, world_size=2, pg_options=options)
    dist.all_reduce(values := torch.ones(1 << 20))
    dist.destroy_process_group()
    return values[-1].item()


@needs_torch
def test_the_torch_backends_restore_may_differ_between_ranks(cluster, tmp_path):
    store = f"file://{tmp_path}/store"
    ranks = [cluster.spawn(with_restore_on_one_rank, store, rank) for rank in range(2)]
    assert [rank.result() for rank in ranks] == [2, 2]


def training(master, group, rank, with_closure):
    import torch

    from ferrule.torch import GradientAveraging

    model = torch.nn.ParameterList([torch.zeros(COUNT)])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    options = {"group": group, "min_peers": 3, "rank_key": rank, "port": 0}
    with GradientAveraging(model, inner, master, **options) as optimizer:

        def find_gradient():
            model[0].grad = torch.full((COUNT,), rank + 1.0)

        for step in range(2):
            if (step, rank) == (1, 2):
                die_midway(optimizer.communicator)
            find_gradient()
            optimizer.step(find_gradient if with_closure else None)
        if rank == 2:
            die()
        moves, counts = model[0].detach().neg().sub(2).unique(return_counts=True)
        return dict(zip(moves.tolist(), counts.tolist(), strict=True)), len(optimizer.contributors)


@needs_torch
@pytest.mark.parametrize("with_closure", [False, True])
def test_gradient_averaging_keeps_what_was_finished_unless_it_has_a_closure(cluster, with_closure):
    def attempt(turn):
        arguments = cluster.address, str(turn)
        peers = [cluster.spawn(training, *arguments, rank, with_closure) for rank in range(3)]
        one, other, _ = (peer.result() for peer in peers)
        moves, contributors = one
        assert one == other and set(moves) <= {1.5, 2}
        assert contributors == (3 if 2 in moves else 2)
        assert len(moves) == 1 or not with_closure
        return set(moves) == ({1.5} if with_closure else {1.5, 2})

    until_a_death_is_midway(attempt)
