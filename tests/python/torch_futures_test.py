"""Callbacks on the backend's futures: what they may wait for, and when they end."""

import gc
import random
import sys
import threading
import time
import traceback
import weakref

import pytest
import torch
import torch.distributed as dist
from support import eventually
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from ferrule.torch import _stall
from ferrule.torch._fixed_group import FixedGroup


def with_power_sgd(rank):
    """Its callbacks make collectives, while the backward pass goes on to the next bucket."""
    dawdling = random.Random(rank)

    def hook(state, bucket):
        time.sleep(dawdling.choice([0, 0, 0.004]))
        return powerSGD_hook.powerSGD_hook(state, bucket)

    for finds_unused in (False, True):
        layers = torch.nn.ModuleList(torch.nn.Linear(64, 64, bias=False) for _ in range(6))
        used = layers[: 5 if finds_unused else 6]
        layers.forward = lambda x, used=used: sum(i * each(x) for i, each in enumerate(used, 1))
        model = torch.nn.parallel.DistributedDataParallel(
            layers, bucket_cap_mb=0.01, find_unused_parameters=finds_unused
        )
        state = powerSGD_hook.PowerSGDState(
            None, start_powerSGD_iter=2, orthogonalization_epsilon=1e-8
        )
        model.register_comm_hook(state, hook)
        for _ in range(12):
            model.zero_grad()
            model(torch.full((64,), rank + 1.0)).sum().backward()
            for factor, layer in enumerate(used, 1):
                expected = torch.full((64, 64), 2.0 * factor)
                torch.testing.assert_close(layer.weight.grad, expected, rtol=0.01, atol=0)
        assert len(state.p_memory_dict) >= 5


def test_power_sgd_with_many_buckets(cluster):
    cluster.run_torch(3, with_power_sgd)


def at_random(rank):
    """All ranks run one random program at different speeds. Each call carries its own number."""
    dawdling, wrong, made = random.Random(rank), [], []

    def run(seed, depth):
        program, futures, ends = random.Random(seed), [], []
        for _ in range(program.randint(1, 3) if depth else 12):
            time.sleep(dawdling.choice([0, 0, 0, 0.002]))
            label, choice = program.getrandbits(40), program.random()
            if futures and choice < 0.4 and depth < 2:
                # The newest future, or an older one that no callback has passed over.
                del futures[: program.randrange(len(futures))]
                # Only a callback on the newest may attach callbacks itself.
                inner = depth + 1 if len(futures) == 1 else 2
                ends.append(futures[0].then(lambda _, label=label, inner=inner: run(label, inner)))
                continue
            made.append(label)
            tensor = torch.tensor([label, -label])
            work = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)
            if choice < 0.85:
                futures.append(work.get_future())
            ends.append((work, tensor, label))
        return ends

    def check(ends):
        for end in ends:
            if not isinstance(end, tuple):
                check(end.wait())
            elif end[0].wait() and end[1].tolist() != [end[2], -end[2]]:
                wrong.append(end[2])

    for seed in range(30):
        check(run(seed, 0))
    return len(made), wrong


def test_callbacks_and_the_program_make_their_collectives_in_one_order(cluster):
    (count, wrong), *others = cluster.run_torch(3, at_random)
    assert count > 400 and not wrong and others == [(count, [])] * 2


def waiting_for_later(rank):
    """The callback is attached before the later call is made, or after it."""
    seen = []
    for way, is_attached_first in [("future", False), ("future", True), ("work", True)]:
        later, made = [], threading.Event()

        def callback(_, later=later, made=made):
            made.wait()
            later[0].wait()
            dist.all_reduce(total := later[1] * 10)
            return total.item()

        if rank == 1:
            hold_back()
        first = dist.barrier(async_op=True).get_future()
        if is_attached_first and rank == 0:
            ended = first.then(callback)
        work = dist.all_reduce(value := torch.ones(1), async_op=True)
        later += [work.get_future() if way == "future" else work, value]
        made.set()
        if not is_attached_first or rank == 1:
            ended = first.then(callback)
        if rank == 0:
            let_go()
        seen.append(ended.wait())
    return seen


def test_a_callback_can_wait_for_a_later_call(cluster):
    assert cluster.run_torch(2, waiting_for_later) == [[40] * 3] * 2


def waiting_for_the_program(rank):
    if rank == 1:
        hold_back()
        return dist.barrier(), dist.barrier()
    _stall._POLLS_ASLEEP = 10
    passed = threading.Event()
    ended = dist.barrier(async_op=True).get_future().then(lambda _: passed.wait())
    let_go()
    dist.barrier()
    passed.set()
    return ended.wait()


def test_a_callback_that_waits_for_the_program_gives_up_its_turn(cluster):
    assert cluster.run_torch(2, waiting_for_the_program)[0]


def too_slow(rank):
    if rank == 1:
        hold_back()
        dist.barrier(), dist.barrier()
        dist.send(torch.empty(1), 0)
        with pytest.raises(RuntimeError, match="global rank 0"):
            dist.barrier()
        return
    _stall._POLLS_ASLEEP = 10
    passed = threading.Event()
    first = dist.barrier(async_op=True).get_future()
    ended = first.then(lambda _: passed.wait() and dist.barrier())
    let_go()
    dist.barrier()
    dist.recv(torch.empty(1), 1)
    passed.set()
    with pytest.raises(RuntimeError, match="may disagree on their order"):
        ended.wait()


def test_a_callback_that_was_passed_cannot_make_a_collective(cluster):
    cluster.run_torch(2, too_slow)


def across_groups(rank):
    """Rank 0's callback waits long for another group, while a later collective is in line."""
    other, own, later = dist.new_group(), torch.ones(1), torch.full((1,), 100.0)

    def callback(_):
        if rank == 1:
            time.sleep(10 * _stall.POLL_S * _stall._POLLS_IN_A_WAIT)
        dist.barrier(other, async_op=True).get_future().wait()
        dist.all_reduce(own)

    if rank == 1:
        hold_back()
    ended = dist.barrier(async_op=True).get_future().then(callback)
    if rank == 0:
        let_go()
    dist.all_reduce(later)
    ended.wait()
    return own.item(), later.item()


def test_a_callback_keeps_its_place_while_it_waits_for_another_group(cluster):
    assert cluster.run_torch(2, across_groups) == [(2, 200)] * 2


def without_the_collector(rank):
    gc.disable()
    if rank == 1:
        hold_back()
    future = dist.all_reduce(tensor := torch.ones(1), async_op=True).get_future()
    if rank == 0:
        let_go()
    future.wait()
    is_alive = weakref.ref(tensor)
    del future, tensor
    eventually(lambda: is_alive() is None)


def test_a_future_lets_go_of_its_tensors(cluster):
    cluster.run_torch(2, without_the_collector)


def reducing_while_destroyed(rank):
    group, total = dist.new_group(), torch.ones(1)
    main = threading.current_thread()

    def callback(_):
        if rank == 0:
            eventually(lambda: is_closing(main))
        group.allreduce([total]).wait()

    if rank == 1:
        hold_back()
    ended = dist.barrier(group, async_op=True).get_future().then(callback)
    if rank == 0:
        let_go()
    dist.destroy_process_group(group)
    ended.wait()
    return total.item()


def test_a_callback_can_reduce_while_its_group_is_destroyed(cluster):
    assert cluster.run_torch(2, reducing_while_destroyed) == [2, 2]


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


def is_closing(thread):
    stack = traceback.walk_stack(sys._current_frames()[thread.ident])
    return any(frame.f_code is FixedGroup.close.__code__ for frame, _ in stack)


def outlives_its_group(rank, kind):
    group = dist.new_group()
    if rank == 1:
        return answer(kind, group)
    main = threading.current_thread()
    began, destroyed = threading.Event(), threading.Event()

    def callback(_):
        began.set()
        eventually(lambda: destroyed.is_set() or is_closing(main))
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
