"""Every training method must learn about as well as plain training on the same text.

Four peers train a byte-level language model of 100,000 parameters on the Python language reference.
`pytest -s tests/python/quality_test.py` prints the held-out losses. Add each new method to METHODS.
"""

from pydoc_data.topics import topics

import torch
from elastic_support import results_of
from torch import nn

import ferrule.torch
from ferrule.torch import DiLoCo, ElasticSampler, GradientAveraging

PEERS, STEPS, ROUND, BATCH, CONTEXT = 4, 900, 30, 64, 12

# The wrapper, its options, the method that it is held against, and by what share it may be worse.
METHODS = {
    "averaging": (GradientAveraging, {}, "plain", 0.01),
    "diloco": (DiLoCo, {"inner_steps": ROUND}, "plain", 0.1),
    "overlap": (DiLoCo, {"inner_steps": ROUND, "overlap": True}, "diloco", 0.1),
    "overlap, int4": (
        DiLoCo,
        {"inner_steps": ROUND, "overlap": True, "quantize": "int4"},
        "diloco",
        0.1,
    ),
    "streaming": (DiLoCo, {"inner_steps": ROUND, "fragments": 3}, "diloco", 0.01),
    "top_k": (DiLoCo, {"inner_steps": ROUND, "top_k": 0.03}, "diloco", 0.1),
}


def train(method, master, rank):
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    # Every tenth stretch of the text is held out.
    stretches = text.unfold(0, 1000, 1000).unfold(1, CONTEXT + 1, 1)
    is_held_out = torch.arange(len(stretches)) % 10 == 0
    held_out, windows = (stretches[each].flatten(0, 1) for each in (is_held_out, ~is_held_out))
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(256, 16),
        nn.Flatten(),
        nn.Linear(16 * CONTEXT, 208),
        nn.GELU(),
        nn.Linear(208, 256),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])

    if method == "plain":
        batches = torch.randperm(len(windows)).repeat(2).split(PEERS * BATCH)
    else:
        wrapper, options = METHODS[method][:2]
        joining = {"group": method, "min_peers": PEERS, "rank_key": rank, "may_found": True}
        optimizer = wrapper(model, optimizer, master, port=0, **joining, **options)
        batches = torch.utils.data.BatchSampler(ElasticSampler(windows, optimizer), BATCH, False)
    for _, batch in zip(range(STEPS), batches, strict=False):
        optimizer.zero_grad()
        loss_of(windows[batch]).backward()
        optimizer.step()
    if method != "plain":
        optimizer.close()
    with torch.no_grad():
        return loss_of(held_out[::4]).item()


def test_each_method_is_near_its_baseline(cluster):
    losses = {"plain": cluster.spawn(train, "plain", None, 0).result()}
    for method in METHODS:
        peers = [cluster.spawn(train, method, cluster.address, rank) for rank in range(PEERS)]
        [losses[method]] = set(results_of(peers))
    print({method: round(loss, 3) for method, loss in losses.items()})
    assert losses["plain"] < 2.2  # Guessing gives 5.5.
    for method, (_, _, baseline, share) in METHODS.items():
        assert losses[method] < (1 + share) * losses[baseline], losses


def test_no_wrapper_is_left_out():
    exported = (getattr(ferrule.torch, name) for name in ferrule.torch.__all__)
    classes = (each for each in exported if isinstance(each, type))
    wrappers = {each for each in classes if issubclass(each, torch.optim.Optimizer)}
    assert wrappers == {wrapper for wrapper, *_ in METHODS.values()}
