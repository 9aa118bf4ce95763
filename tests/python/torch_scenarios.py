"""Ordinary uses of `torch.distributed`, which torch_parity_test.py runs on Gloo and on Ferrule.

Each takes the rank, of four, and a folder, and returns all that the rank has seen.
"""

import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

RANKS = 4
Op = dist.ReduceOp
IS_OLDER = torch.__version__ < "2.16"
CALLS, TRAINING = [], []


def among(scenarios):
    return lambda scenario: scenarios.append(scenario) or scenario


def numbers(rank, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums do not depend on the order."""
    return torch.randint(1, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def after(call, tensor, *arguments, **keywords):
    call(tensor, *arguments, **keywords)
    return tensor


def fails(call, *arguments):
    try:
        call(*arguments)
    except RuntimeError:
        return True
    return False


@among(CALLS)
def reductions(rank, folder):
    whole = (torch.int8, torch.uint8, torch.int32, torch.int64)
    real = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    cases = [(op, kind) for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX) for kind in whole + real]
    cases += [(op, kind) for op in (Op.BAND, Op.BOR, Op.BXOR) for kind in whole]
    cases += [(op, kind) for op in (Op.SUM, Op.AVG) for kind in (*real, torch.complex64)]
    seen = [after(dist.all_reduce, numbers(rank, 5, dtype=kind), op) for op, kind in cases]
    seen += [after(dist.all_reduce, numbers(rank, *shape)) for shape in [(), (0,), (300_001,)]]
    seen += [after(dist.all_reduce, numbers(rank, 9) > 1, op) for op in (Op.MIN, Op.MAX, Op.BXOR)]
    reduced = after(dist.reduce, numbers(rank, 5), 2, Op.MAX)
    return seen, reduced if rank == 2 else None


@among(CALLS)
def movements(rank, folder):
    def own(*shape):
        return numbers(rank, *shape)

    def parts():
        return list(own(RANKS, 3))

    rows = [rank + 1] * RANKS, list(range(1, RANKS + 1))
    dist.gather(own(3), gathered := parts() if rank == 1 else None, 1)
    return [
        gathered,
        after(dist.broadcast, own(2, 3), 3),
        after(dist.all_gather, parts(), own(3)),
        after(dist.all_gather_into_tensor, own(RANKS * 2, 3), own(2, 3)),
        after(dist.scatter, own(3), parts() if rank == 2 else None, 2),
        after(dist.reduce_scatter, own(3), parts()),
        after(dist.reduce_scatter_tensor, own(2), own(2 * RANKS)),
        after(dist.all_to_all_single, own(RANKS, 2), own(RANKS, 2)),
        after(dist.all_to_all_single, own(sum(rows[0]), 2), own(sum(rows[1]), 2), *rows),
    ]


@among(CALLS)
def unusual_memory(rank, folder):
    shifted = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).fill_(rank)
    twice = numbers(rank, 3)
    dist.all_reduce_coalesced([twice, twice, other := numbers(rank, 2)])
    inside, crossed, scattered = (numbers(rank, RANKS, 2) for _ in range(3))
    dist.all_gather_into_tensor(inside.view(-1), inside[rank])
    dist.all_gather_into_tensor(crossed.view(-1), crossed[0])
    dist.reduce_scatter_tensor(scattered[0], scattered.view(-1))
    wrapped = functional.all_reduce(numbers(rank, 2), "sum", dist.group.WORLD)
    with torch.inference_mode():
        inferred = after(dist.all_gather, list(numbers(rank, RANKS, 2)), numbers(rank, 2))
    return [
        after(dist.broadcast, shifted, 1).clone(),
        (twice, other, inside, crossed, scattered[0], inferred),
        after(dist.all_reduce, numbers(rank, 3, 4).T),
        after(dist.all_reduce, numbers(rank, 2, 3, 2, 2).to(memory_format=torch.channels_last)),
        after(dist.all_reduce, nn.Parameter(numbers(rank, 2))),
        after(dist.all_reduce, torch.empty(2, device="meta")).shape,
        after(dist.all_reduce, wrapped) + 0,
    ]


@among(CALLS)
def sparse_tensors(rank, folder):
    repeated = torch.sparse_coo_tensor([[rank, 0, rank]], numbers(rank, 3, 2), (5, 2))
    tensors = [
        repeated,
        (numbers(rank, 3, 4, dtype=torch.int64) // 3).to_sparse(),
        (numbers(rank, 6) * (rank == 1)).to_sparse(),
        torch.zeros(2).to_sparse(),
    ]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    dense = after(dist.all_reduce, numbers(rank, 2))
    results = [work.get_future().wait()[0] for work in works]
    entries = [(each.indices(), each.values()) for each in results]
    return dense, entries, [each.to_dense() for each in tensors]


@among(CALLS)
def objects(rank, folder):
    dist.gather_object({rank}, gathered := [None] * RANKS if rank == 0 else None)
    passed = [rank, "x" * rank]
    (dist.recv_object_list if rank % 2 else dist.send_object_list)(passed, rank ^ 1)
    return [
        (gathered, passed),
        after(dist.all_gather_object, [None] * RANKS, {"rank": [rank] * rank}),
        after(dist.broadcast_object_list, [rank, str(rank)], 2),
        after(dist.scatter_object_list, [None], [*"abcd"] if rank == 1 else None, 1),
    ]


@among(CALLS)
def messages(rank, folder):
    before, behind = (rank - 1) % RANKS, (rank + 1) % RANKS
    grid = numbers(rank, 3, 2)
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, grid[0], before, tag=1),
            dist.P2POp(dist.irecv, grid[1], before, tag=2),
            dist.P2POp(dist.isend, grid[2], behind, tag=2),
            dist.P2POp(dist.isend, numbers(rank + 9, 2), behind, tag=1),
        ]
    )
    waited = [work.wait() for work in works]
    if rank > 0:
        return grid, waited, dist.send(torch.tensor(rank), 0)
    got = torch.tensor(0)
    return grid, waited, sorted((dist.recv(got), got.item()) for _ in range(RANKS - 1))


@among(CALLS)
def groups(rank, folder):
    seen = []
    odd, pair = dist.new_group([1, 3]), dist.new_subgroups(2)[0]
    alone = dist.new_group([rank], use_local_synchronization=True)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    for group in [pair, alone, mesh.get_group("rows"), *[odd] * (rank % 2)]:
        total = after(dist.all_reduce, numbers(rank, 2), group=group)
        seen.append((total, dist.get_process_group_ranks(group), group.rank(), group.group_desc))
    dist.destroy_process_group(odd)
    dist.destroy_process_group(pair)
    if not IS_OLDER:  # There it needs a GPU.
        part = dist.split_group(split_ranks=[[0, 2, 3]])
        seen.append(after(dist.broadcast, numbers(rank, 2), 3, part) if rank != 1 else None)
    return seen, sorted(map(str, dist.group.WORLD._device_types)), dist.barrier()


@among(CALLS)
def asynchronous_calls(rank, folder):
    world = dist.group.WORLD
    tensors = [numbers(rank + index, 3) for index in range(40)]
    futures = [dist.all_reduce(each, async_op=True).get_future() for each in tensors]
    doubled = torch.futures.wait_all([each.then(lambda f: 2 * f.value()[0]) for each in futures])
    dist.all_gather(unwaited := list(numbers(rank, RANKS, 2)), numbers(rank, 2), async_op=True)
    dist.barrier()
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in tensors[:2]:
            dist.all_reduce(tensor)
    manager.wait()
    world.allreduce(short := numbers(rank, 2), op=Op.MAX).wait()
    world.broadcast(shorter := numbers(rank, 2), root=1).wait()

    # No call that is asynchronous waits for the other ranks.
    if rank > 0:
        dist.recv(torch.empty(1), 0)
    first = dist.all_reduce(numbers(rank, 2), async_op=True).get_future()
    rest = [dist.broadcast(numbers(rank, 2), 1, async_op=True), dist.barrier(async_op=True)]
    if rank == 0:
        assert not any(work.is_completed() for work in rest)
        assert fails(rest[0].wait, timedelta(milliseconds=10))
        for other in range(1, RANKS):
            dist.send(torch.empty(1), other)
    return doubled, unwaited, tensors, short, shorter, first.wait(), [work.wait() for work in rest]


@among(CALLS)
def a_thread_for_each_group(rank, folder):
    seen = {}

    def reduce_in(index, group):
        seen[index] = [after(dist.all_reduce, numbers(rank, 2), group=group) for _ in range(10)]

    threads = [threading.Thread(target=reduce_in, args=(i, dist.new_group())) for i in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return seen[0], seen[1]


@among(CALLS)
def functional_and_differentiable(rank, folder):
    world, own = dist.group.WORLD, numbers(rank, RANKS, 2)
    results = [
        functional.all_reduce(own, "max", world),
        functional.broadcast(own, 1, world),
        functional.all_gather_tensor(own, 1, world),
        functional.reduce_scatter_tensor(own, "sum", 0, world),
        functional.all_to_all_single(own, None, None, world),
        functional.permute_tensor(own.view(-1), [1, 2, 3, 0], world),
        *functional.all_reduce_coalesced([own, own + 1], "sum", world),
    ]
    leaf = numbers(rank, 2).requires_grad_()
    (differentiable.all_reduce(leaf) * differentiable.broadcast(leaf, 1)).sum().backward()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_gather(parts := list(numbers(rank, RANKS, 2)), own[0], async_op=True)
        results += [functional.wait_tensor(each).clone() for each in parts]
    return [each + 0 for each in results], leaf.grad


@among(CALLS)
def profiles(rank, folder):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(2, 2), 0, async_op=True).wait()
        (dist.recv if rank % 2 else dist.send)(torch.ones(5), rank ^ 1)
    prefix = f"{dist.get_backend()}:"
    events = [event for event in profile.events() if event.name.startswith(prefix)]
    return sorted((event.name.removeprefix(prefix), event.input_shapes) for event in events)


@among(CALLS)
def monitored_barriers(rank, folder):
    group = dist.new_group()
    # The function of older versions refuses all names but "gloo".
    barrier = group.monitored_barrier if IS_OLDER else dist.monitored_barrier
    own = {} if IS_OLDER else {"group": group}
    barrier(timeout=timedelta(minutes=1), **own)
    said = None
    if rank == 0:
        try:
            barrier(timeout=timedelta(milliseconds=50), wait_all_ranks=True, **own)
        except RuntimeError as error:
            said = "Ranks 1, 2, 3 failed to pass monitoredBarrier in 50 ms" in str(error)
    return said, dist.barrier()


@among(CALLS)
def timeouts(rank, folder):
    """Ranks 0 and 1 each time out in a group, while 2 and 3 outlast the timeout of a third."""
    timeout = timedelta(milliseconds=400)
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3], [2, 3])]
    for group in groups:
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            group.set_timeout(timeout)
    # The timeout of a message counts from the wait, so this one can be posted long before.
    got = torch.zeros(1)
    work = dist.irecv(got, 2, groups[2]) if rank == 3 else None
    dist.barrier()
    began = time.monotonic()
    if rank < 2:
        if rank == 0:
            seen = fails(dist.all_reduce, got, Op.SUM, groups[0])
        else:
            seen = fails(dist.irecv(got, 3, groups[1]).wait, timeout)
        seen = seen, 0.4 <= time.monotonic() - began < 8
    dist.barrier()
    if rank >= 2:
        work = work or dist.isend(got + 1, 3, groups[2])
        seen = work.wait(timedelta(minutes=1)), got
    return seen


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 40), nn.Linear(40, 1))


def train(rank, model, optimizer=None, steps=5):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    generator, losses = torch.Generator().manual_seed(rank), []
    for _ in range(steps):
        inputs = torch.randn(16, 8, generator=generator)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@among(TRAINING)
def ddp(rank, folder):
    options = [
        {"bucket_cap_mb": 0.001},
        {"static_graph": True},
        {"gradient_as_bucket_view": True},
    ]
    seen = [train(rank, DDP(network(), **each)) for each in options]
    partly_used = network()
    partly_used[0].spare = nn.Linear(2, 2)
    seen.append(train(rank, DDP(partly_used, find_unused_parameters=True)))
    normalised = DDP(nn.Sequential(nn.BatchNorm1d(8), network()))
    with (uneven := DDP(network())).join():
        seen.append(train(rank, uneven, steps=2 + rank))
    return seen, train(rank, normalised), normalised.state_dict(), uneven.state_dict()


@among(TRAINING)
def ddp_with_hooks(rank, folder):
    plain, compressed = DDP(network(), bucket_cap_mb=0.001), DDP(network())
    plain.register_comm_hook(None, default_hooks.allreduce_hook)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    compressed.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(rank, plain), train(rank, compressed)


@among(TRAINING)
def ddp_with_sparse_gradients(rank, folder):
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Embedding(9, 8, sparse=True), network()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.tensor([rank, step, rank])).sum().backward()
        optimizer.step()
    return model.state_dict()


@among(TRAINING)
def zero_redundancy(rank, folder):
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.02, momentum=0.5)
    losses = train(rank, model, optimizer)
    optimizer.consolidate_state_dict()
    return losses, optimizer.state_dict()["state"] if rank == 0 else None


@among(TRAINING)
def compiled(rank, folder):
    def with_a_collective(tensor):
        dist.all_reduce(tensor := tensor + 1)
        return tensor * 2

    torch.compiler.reset()
    whole = torch.compile(with_a_collective, backend="eager", fullgraph=True)
    return train(rank, torch.compile(DDP(network()), backend="eager")), whole(numbers(rank, 2))


def sharded(mesh):
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


@among(TRAINING)
def fsdp_and_checkpoints(rank, folder):
    flat = sharded(init_device_mesh("cpu", (RANKS,)))
    hybrid = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")))
    losses = train(rank, flat), train(rank, hybrid)
    checkpoint.async_save(flat.state_dict(), checkpoint_id=folder / "saved").result()
    checkpoint.load(loaded := hybrid.state_dict(), checkpoint_id=folder / "saved")
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dict.set_model_state_dict(
        flat, network().state_dict() if rank == 0 else {}, options=options
    )
    return losses, [each.full_tensor() for each in (*loaded.values(), *flat.parameters())]


@among(TRAINING)
def dtensor(rank, folder):
    mesh, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (RANKS,))
    spread = distribute_tensor(numbers(0, 5, 5), mesh, [Shard(0), Shard(1)])
    moved = [
        spread.redistribute(mesh, placements).to_local() + 0
        for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(0)])
    ]
    partial = type(spread).from_local(numbers(rank, 4), line, [Partial()])
    model = parallelize_module(network(), line, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return moved, (spread @ spread).full_tensor(), partial.full_tensor(), train(0, model)


@among(TRAINING)
def pipeline(rank, folder):
    torch.manual_seed(rank)
    stage = PipelineStage(layer := nn.Linear(4, 4), rank, RANKS, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    schedule.step(*[numbers(0, 8, 4)] * (rank == 0), target=numbers(1, 8, 4))
    return layer.weight.grad
