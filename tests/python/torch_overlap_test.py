"""`GradientAveraging` with large gradients, against plain training on all the peers' batches."""

import pytest
import torch
from elastic_support import draw, record_warnings, results_of, wait_for_newcomer, wrap
from support import die, eventually
from torch import nn
from torch.utils.checkpoint import checkpoint

from ferrule.torch._buckets import Buckets

PEERS, STEPS, ODD_STEP = 3, 9, 5


def build(width=600):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
    model.spare = nn.Linear(width, 1)
    return model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)


def loss_of(model, seed, rows=4, call=lambda layer, inputs: layer(inputs)):
    hidden = draw(seed, rows, model[0].in_features).requires_grad_()
    for layer in list(model)[:4]:
        hidden = call(layer, hidden).tanh()
    return (hidden - 1).square().mean()


# Each makes one peer's gradients of one step.


def ordinary(model, rank, step):
    loss_of(model, PEERS * step + rank).backward()


def accumulating(model, rank, step):
    for part in range(1 + rank):
        loss_of(model, 100 * part + PEERS * step + rank).backward()


def with_one_more_pass(model, rank, step):
    accumulating(model, rank + ((rank, step) == (1, ODD_STEP)), step)


def with_one_pass_fewer(model, rank, step):
    accumulating(model, rank - ((rank, step) == (1, ODD_STEP)), step)


def with_no_pass(model, rank, step):
    if (rank, step) != (1, ODD_STEP):
        ordinary(model, rank, step)


def with_a_rare_layer(model, rank, step):
    extra = model.spare(draw(0, 600)).sum() / 100 if (rank, step) == (1, ODD_STEP) else 0
    (loss_of(model, PEERS * step + rank) + extra).backward()


def with_checkpoints(model, rank, step):
    def call(layer, inputs):
        return checkpoint(layer, inputs, use_reentrant=True)

    loss_of(model, PEERS * step + rank, call=call).backward()


def clipping(model, rank, step):
    ordinary(model, rank, step)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def scaling_the_data(model, rank, step):
    ordinary(model, rank, step)
    model[1].weight.grad.data.mul_(rank + 2)


def with_a_hook_of_its_own(model, rank, step):
    def scale(parameter):
        parameter.grad.mul_(rank)

    with model[1].weight.register_post_accumulate_grad_hook(scale):
        ordinary(model, rank, step)


def with_a_thaw(model, rank, step):
    model[0].requires_grad_(step >= ODD_STEP)
    ordinary(model, rank, step)


def rebinding(model, rank, step):
    ordinary(model, rank, step)
    model[1].weight.grad.data = model[1].weight.grad.data * rank


def with_a_small_edit(model, rank, step):
    ordinary(model, rank, step)
    model[1].weight.grad.data[rank, 1:9] = 1


def keeping_gradients(model, rank, step):
    ordinary(model, rank, step)
    kept = [each.grad.detach() for each in model[1].parameters()]
    model.zero_grad()
    ordinary(model, rank, step + 100)
    for parameter, earlier in zip(model[1].parameters(), kept, strict=True):
        parameter.grad += earlier


def with_a_graph(model, rank, step):
    loss_of(model, PEERS * step + rank).backward(create_graph=True)
    torch.autograd.grad(model[3].bias.grad.sum(), model[3].bias)


OVERLAPPING = [ordinary, accumulating, with_checkpoints]
SURPRISING = [with_one_more_pass, with_one_pass_fewer, with_no_pass, with_a_rare_layer, with_a_thaw]
EDITING = [
    clipping,
    scaling_the_data,
    with_a_hook_of_its_own,
    rebinding,
    with_a_small_edit,
    keeping_gradients,
    with_a_graph,
]


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors]).numpy()


def train_plainly(backward, ranks_at=lambda step: range(PEERS)):
    model, optimizer = build()
    for step in range(STEPS):
        sums = {}
        for rank in ranks_at(step):
            optimizer.zero_grad()
            backward(model, rank, step)
            for each in model.parameters():
                if each.grad is not None:
                    sums[each] = sums.get(each, 0) + each.grad.detach() / len(ranks_at(step))
        for each in model.parameters():
            each.grad = sums.get(each)
        optimizer.step()
    return flat(model.parameters())


def count_starts(then=lambda starts: None):
    starts, start = [], Buckets.start

    def counting(*given):
        starts.append(start(*given))
        then(starts)
        return starts[-1]

    Buckets.start = counting
    return starts


def train(master, rank, loops):
    """Returns the weights of each loop, and the steps whose buckets started before `step`."""
    starts, results = count_starts(), []
    for number, (backward, options) in enumerate(loops):
        model, inner = build()
        options |= {"group": str(number), "min_peers": PEERS, "rank_key": rank, "may_found": True}
        early = []
        with wrap("averaging", model, inner, master, **options) as trainer:
            for step in range(STEPS):
                trainer.zero_grad()
                starts.clear()
                backward(model, rank, step)
                early += [step] * bool(starts)
                if (backward, step) == (with_one_pass_fewer, ODD_STEP):
                    trainer.communicator.barrier()
                trainer.step()
        gradients = (each.grad for each in model.parameters() if each.grad is not None)
        storages = {each.untyped_storage().data_ptr() for each in gradients}
        assert backward not in OVERLAPPING or (len(storages) == 1) == options.get("overlap", True)
        results.append((flat(model.parameters()), early))
    return results


def run_loops(cluster, loops):
    first, *others = results_of([cluster.spawn(train, cluster.address, n, loops) for n in range(3)])
    for (backward, _), (weights, _), *rest in zip(loops, first, *others, strict=True):
        assert all(weights.tobytes() == each.tobytes() for each, _ in rest), backward
        expected = train_plainly(backward)
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6, msg=str(backward))
    return first


def test_a_steady_loop_overlaps_and_gets_the_bits_of_one_that_does_not(cluster):
    loops = [(each, {}) for each in OVERLAPPING] + [(ordinary, {"overlap": False})]
    *overlapped, (weights, early) = run_loops(cluster, loops)
    assert [each for _, each in overlapped] == [list(range(3, STEPS))] * 3 and not early
    assert overlapped[0][0].tobytes() == weights.tobytes()


def test_a_step_that_is_not_like_the_others_still_gets_the_mean(cluster):
    assert all(ODD_STEP in early for _, early in run_loops(cluster, [(n, {}) for n in SURPRISING]))


def test_a_loop_that_changes_its_gradients_changes_its_own(cluster):
    assert not any(early for _, early in run_loops(cluster, [(each, {}) for each in EDITING]))


def die_between_buckets(master, folder, rank):
    """Rank 2 dies once its first bucket of the odd step is through. Rank 3 joins later."""
    model, inner = build()
    if rank == 3:
        eventually((folder / "invited").exists)
    seen = None
    with wrap("averaging", model, inner, master, min_peers=PEERS, rank_key=rank) as trainer:
        while (step := trainer.steps) < STEPS + 6:
            if (rank, step) == (2, ODD_STEP):
                count_starts(then=lambda starts: starts[0].wait() and die())
            if rank < 2 and step == STEPS:
                wait_for_newcomer(trainer, folder / "invited")
            trainer.zero_grad()
            weights = flat(model.parameters())
            ordinary(model, rank, step)
            trainer.step()
            if step == ODD_STEP:
                seen = weights, flat(each.grad for each in list(model.parameters())[:8])
    return flat(model.parameters()).tobytes(), len(trainer.contributors), seen


def test_a_death_between_two_buckets_leaves_one_step_on_all_survivors(cluster, tmp_path):
    peers = [cluster.spawn(die_between_buckets, cluster.address, tmp_path, n) for n in range(4)]
    first, second, dead, newcomer = results_of(peers)
    assert dead is None and first[:2] == second[:2] == newcomer[:2] and first[1] == 3
    model, (weights, mean) = build()[0], first[2]
    nn.utils.vector_to_parameters(torch.from_numpy(weights), model.parameters())
    own = []
    for rank in range(PEERS):
        model.zero_grad()
        ordinary(model, rank, ODD_STEP)
        own.append(flat(each.grad for each in list(model.parameters())[:8]))
    of_all, of_survivors = (abs(mean - sum(own[:n]) / n) < 1e-9 for n in (3, 2))
    assert (of_all | of_survivors).all() and 0.1 < of_all.mean() < 0.5


def with_batches(master, width, rows, rank):
    model, optimizer = build(width)
    if master:
        optimizer = wrap("averaging", model, optimizer, master, min_peers=PEERS, may_found=True)
    for step in range(STEPS):
        optimizer.zero_grad()
        counts = {n: rows[(n + step) % PEERS] for n in range(PEERS)}
        if master:  # The mean over an empty batch is NaN.
            loss_of(model, PEERS * step + rank, counts[rank]).backward()
            optimizer.step(weight=counts[rank])
        else:
            losses = (loss_of(model, PEERS * step + n, k) * k for n, k in counts.items() if k)
            (sum(losses) / sum(rows)).backward()
            optimizer.step()
    return flat(model.parameters())


@pytest.mark.parametrize(("width", "rows"), [(8, (1, 9, 0)), (600, (1, 9, 4)), (600, (1, 9, 0))])
def test_with_weights_the_mean_is_over_the_samples(cluster, width, rows):
    peers = [cluster.spawn(with_batches, cluster.address, width, rows, n) for n in range(PEERS)]
    first, *others = results_of(peers)
    assert all(first.tobytes() == each.tobytes() for each in others)
    torch.testing.assert_close(first, with_batches(None, width, rows, 0), rtol=0, atol=1e-6)


def with_its_own_buffers(master, rank):
    """It zeroes them through its own references, as a loop that replays a CUDA graph does."""
    model, inner = build()
    for each in (used := list(model.parameters())[:8]):
        each.grad = torch.zeros_like(each)
    buffers = [each.grad for each in used]
    with wrap("averaging", model, inner, master, min_peers=PEERS) as trainer:
        for step in range(STEPS):
            torch._foreach_zero_(buffers)
            ordinary(model, rank, step)
            trainer.step()
    return flat(model.parameters())


def test_gradients_that_a_loop_has_allocated_stay_its_own(cluster):
    peers = [cluster.spawn(with_its_own_buffers, cluster.address, n) for n in range(PEERS)]
    torch.testing.assert_close(results_of(peers)[0], train_plainly(ordinary), rtol=0, atol=1e-6)


def fail_in_backward(model):
    def fail(_):
        raise MemoryError

    with model[0].bias.register_hook(fail), pytest.raises(MemoryError):
        ordinary(model, 0, 100)


def with_a_surprise(master, rank, surprise):
    warnings, skipped = record_warnings(), []
    model, inner = build()
    with wrap("averaging", model, inner, master, min_peers=2, may_found=True) as trainer:
        for step in range(STEPS):
            now = surprise if (rank, step) == (1, ODD_STEP) else None
            trainer.zero_grad()
            if now in ("bad batch", "exception"):
                fail_in_backward(model) if now == "exception" else ordinary(model, 0, 100)
                trainer.zero_grad()
            (scaling_the_data if now == "edit" else ordinary)(model, rank, step)
            before = flat(model.parameters())
            trainer.step(weight=0 if now == "weight" else None)
            skipped += [step] * bool((before == flat(model.parameters())).all())
    assert not any(each._post_accumulate_grad_hooks for each in model.parameters())
    return flat(model.parameters()).tobytes(), skipped, warnings()


@pytest.mark.parametrize("surprise", ["edit", "bad batch", "exception", "weight"])
def test_a_mean_that_holds_what_it_should_not_is_never_applied(cluster, surprise):
    peers = [cluster.spawn(with_a_surprise, cluster.address, n, surprise) for n in (0, 1)]
    first, second = results_of(peers)
    assert first == second and first[1] == [ODD_STEP] and "update is skipped" in first[2][0]
