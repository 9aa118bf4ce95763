"""Callbacks on the backend's futures: what they may wait for, and when they end."""

import sys
import threading
import traceback

import pytest
import torch
import torch.distributed as dist
from support import eventually
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook


def with_a_hook(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(20):
        model.zero_grad()
        model(torch.full((64,), rank + 1.0)).sum().backward()
    torch.testing.assert_close(
        model.module.weight.grad, torch.full((64, 64), 1.5), rtol=0.01, atol=0
    )


def test_a_callback_can_wait_for_another_future(cluster):
    cluster.run_torch(2, with_a_hook)


def messages_in_a_callback(rank):
    def exchange(_):
        arrived = dist.irecv(got := torch.empty(1), 1 - rank).get_future()
        dist.send(torch.full((1,), float(rank)), 1 - rank)
        arrived.wait()
        return got.item()

    # The barrier cannot end before the last rank is there, so both callbacks are queued by then.
    if rank == 2:
        for other in range(2):
            dist.recv(torch.empty(1), other)
        return dist.barrier()
    future = dist.barrier(async_op=True).get_future().then(exchange)
    dist.send(torch.empty(1), 2)
    return future.wait()


def test_a_callback_can_take_the_future_of_a_message(cluster):
    assert cluster.run_torch(3, messages_in_a_callback) == [1, 0, None]


def collective_behind_a_message(rank):
    def reduce(_):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        dist.isend(torch.empty(1), 1)
        return work.get_future().wait()[0].item()

    def receive(_):
        reduced = dist.irecv(torch.empty(1), 1).get_future().then(reduce)
        dist.send(torch.empty(1), 1)
        return reduced.wait()

    # Rank 1 holds each call back until rank 0 has attached its callback.
    if rank == 0:
        future = dist.barrier(async_op=True).get_future().then(receive)
        dist.send(torch.empty(1), 1)
        return future.wait()
    dist.recv(torch.empty(1), 0)
    dist.barrier()
    dist.recv(torch.empty(1), 0)
    dist.send(torch.empty(1), 0)
    dist.recv(torch.empty(1), 0)
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_the_callback_of_a_message_can_wait_for_a_collective(cluster):
    assert cluster.run_torch(2, collective_behind_a_message) == [2, 2]


def let_go():
    dist.send(torch.empty(1), 1)


def hold_back():
    dist.recv(torch.empty(1), 0)


def future_of(kind, group=None):
    """Rank 1 ends it with `answer`."""
    if kind == "message":
        return dist.irecv(torch.empty(1), 1, group).get_future()
    return dist.barrier(group, async_op=True).get_future()


def answer(kind, group=None):
    hold_back()
    dist.send(torch.empty(1), 0, group) if kind == "message" else dist.barrier(group)


def nested(rank, calls):
    """The callback of each call makes the next, and goes on before it waits for that one."""
    groups = {"world": None, "other": dist.new_group()}

    def depth_of(rest):
        if not rest:
            return 0
        (kind, group), *later = rest
        future = future_of(kind, groups[group]).then(lambda _: depth_of(later))
        let_go()
        return future.wait() + 1

    if rank == 0:
        return depth_of(calls)
    for kind, group in calls:
        answer(kind, groups[group])


@pytest.mark.parametrize(
    "calls",
    [
        [("message", "world"), ("barrier", "world")],
        [("barrier", "world"), ("barrier", "world")],
        [("barrier", "world"), ("message", "world"), ("barrier", "world")],
        [("barrier", "world"), ("barrier", "other"), ("barrier", "world")],
    ],
    ids=str,
)
def test_callbacks_nest(cluster, calls):
    assert cluster.run_torch(2, nested, calls) == [len(calls), None]


def is_joining(thread):
    stack = traceback.walk_stack(sys._current_frames()[thread.ident])
    return any(frame.f_code is threading.Thread.join.__code__ for frame, _ in stack)


def outlives_its_group(rank, kind):
    group = dist.new_group()
    if rank == 1:
        return answer(kind, group)
    main = threading.current_thread()
    began, destroyed = threading.Event(), threading.Event()

    def callback(_):
        began.set()
        eventually(lambda: destroyed.is_set() or is_joining(main))
        return destroyed.is_set()

    future = future_of(kind, group).then(callback)
    let_go()
    began.wait()
    dist.destroy_process_group(group)
    destroyed.set()
    return future.wait()


@pytest.mark.parametrize("kind", ["message", "barrier"])
def test_destroying_a_group_waits_for_its_callbacks(cluster, kind):
    assert cluster.run_torch(2, outlives_its_group, kind) == [False, None]
