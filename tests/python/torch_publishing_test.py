"""Publishers and subscribers of models."""

import contextlib
import copy

import pytest
import torch
from support import PATIENCE_S, context
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import ferrule
from ferrule.torch import Publisher, Subscriber

BUSY_CYCLES = 20_000_000  # About 10 ms.


class Language(nn.Module):
    """Its output layer is tied to its embedding, and three ranks cannot split it evenly."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(50, 16)
        self.body = nn.Sequential(nn.Linear(16, 2), nn.BatchNorm1d(2), nn.Linear(2, 16))
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


class Oddities(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.transposed = nn.Parameter(torch.randn(5, 7).T)
        self.complex = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.scalar = nn.Parameter(torch.randn(()))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.empty_too = nn.Parameter(torch.empty(0, 3))
        whole = torch.randn(10)
        buffers = {
            "mask": torch.randn(9, 9) > 0,
            "flag": torch.tensor(seed % 2 == 0),
            "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
            "float8": torch.randn(6).to(torch.float8_e4m3fn),
            "expanded": torch.randn(1, 4).expand(3, 4),
            "whole": whole,
            "same": whole,
            "part": whole[2:5],
            "unset": None,
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self.register_buffer("cache", torch.full((seed + 1,), seed), persistent=False)


def train(model):
    tokens = torch.arange(8)
    nn.functional.cross_entropy(model(tokens), tokens + 1).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def values_of(model):
    whole = {
        name: each.full_tensor() if hasattr(each, "full_tensor") else each
        for name, each in model.state_dict().items()
    }
    return {name: (each.dtype, each.tolist()) for name, each in whole.items()}


@contextlib.contextmanager
def connected(master, trainer, worker, **options):
    """Gives a function that brings the worker to the trainer's weights."""
    with (
        Publisher.open(trainer, master=master, topic="policy", **options) as publisher,
        Subscriber.open(worker, master=master, topic="policy") as subscriber,
    ):

        def hand_over():
            before = subscriber.bytes_received
            publisher.publish()
            assert subscriber.update(timeout=PATIENCE_S)
            assert subscriber.revision == publisher.revision
            return subscriber.bytes_received - before

        yield hand_over


def test_revisions_count_up_and_weights_stay_tied(cluster):
    trainer, worker = Language(0), Language(1)
    with (
        Publisher.open(trainer, cluster.address) as publisher,
        Subscriber.open(worker, cluster.address) as subscriber,
    ):
        assert not subscriber.update() and subscriber.revision == publisher.revision == 0
        for given, expected in [(None, 1), (None, 2), (10, 10), (None, 11)]:
            train(trainer)
            publisher.publish(given)
            assert subscriber.update(PATIENCE_S) and subscriber.revision == expected
            assert values_of(worker) == values_of(trainer)
        assert not subscriber.update() and worker.head.weight is worker.embedding.weight
        for revision in (-1, 1.5, "latest"):
            with pytest.raises(ferrule.InvalidArgument, match="revision"):
                publisher.publish(revision)
        assert publisher.revision == 11 and publisher.bytes_sent > 0


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
@pytest.mark.parametrize("called_in_inference_mode", [False, True])
def test_odd_tensors(cluster, made_in_inference_mode, called_in_inference_mode):
    with torch.inference_mode(made_in_inference_mode):
        trainer, worker = Oddities(0), Oddities(1)
    with connected(cluster.address, trainer, worker) as hand_over:
        for _ in range(2):
            with torch.inference_mode():
                trainer.transposed.add_(1)
            with torch.inference_mode(called_in_inference_mode):
                hand_over()
            assert values_of(worker) == values_of(trainer)
    assert worker.cache.tolist() == [1, 1] and not worker.transposed.is_contiguous()


def test_a_small_change_of_bfloat16_costs_few_bytes(cluster):
    torch.manual_seed(0)
    trainer, worker = (nn.Linear(2048, 2048, bias=False, dtype=torch.bfloat16) for _ in range(2))
    with connected(cluster.address, trainer, worker) as hand_over:
        hand_over()
        # As in training, a value that changes moves to a neighbour.
        steps = (torch.rand(2048, 2048) < 0.01) * (torch.randint(2, (2048, 2048)) * 2 - 1)
        trainer.weight.data.view(torch.int16).add_(steps.short())
        assert hand_over() * 40 <= trainer.weight.nbytes
    assert torch.equal(worker.weight.view(torch.int16), trainer.weight.view(torch.int16))


def test_a_trainer_in_float32_publishes_bfloat16(cluster):
    trainer, worker, wide = Language(0), Language(1).bfloat16(), Language(2)
    with (
        connected(cluster.address, trainer, worker, dtype=torch.bfloat16) as hand_over,
        Subscriber.open(wide, cluster.address, topic="policy", dtype=torch.bfloat16) as widening,
    ):
        train(trainer)
        exact = values_of(trainer)
        hand_over()
        assert widening.update(PATIENCE_S)
    assert values_of(trainer) == exact
    assert values_of(worker) == values_of(trainer.bfloat16())
    assert values_of(wide) == values_of(trainer.float())


def test_models_may_get_new_memory(cluster):
    def replace_data(model):
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()

    def replace_parameters(model):
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)

    def transpose(model):
        model.body[0].weight.data = model.body[0].weight.data.T.contiguous().T

    def convert(model):
        model.double().float()

    trainer, worker = Language(0), Language(1)
    with connected(cluster.address, trainer, worker) as hand_over:
        for move in (replace_data, transpose, convert, replace_parameters):
            move(trainer), move(worker)
            train(trainer)
            hand_over()
            assert values_of(worker) == values_of(trainer)


def test_autograd_and_autocast_notice_an_update(cluster):
    torch.manual_seed(0)
    trainer, worker, inputs = nn.Linear(4, 4), nn.Linear(4, 4), torch.ones(4, requires_grad=True)
    with connected(cluster.address, trainer, worker) as hand_over:
        stale = worker(inputs).sum()
        with torch.autocast("cpu"):
            worker(inputs)
            hand_over()
            assert torch.equal(worker(inputs), trainer(inputs))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_ctrl_c_leaves_no_half_model(cluster, monkeypatch):
    update = ferrule.Subscriber.update

    def interrupted(*arguments):
        assert update(*arguments)
        raise KeyboardInterrupt

    trainer, worker = Oddities(0), Oddities(1)
    monkeypatch.setattr(ferrule.Subscriber, "update", interrupted)
    with connected(cluster.address, trainer, worker) as hand_over:
        with pytest.raises(KeyboardInterrupt):
            hand_over()
    assert values_of(worker) == values_of(trainer)


def wrapped(rank, master):
    trainer, worker = Language(0), Language(1)
    trainer.body = checkpoint_wrapper(trainer.body)
    worker.embedding = torch.compile(worker.embedding, backend="eager")
    outer = torch.compile(DistributedDataParallel(trainer), backend="eager")
    with connected(master, outer, worker) as hand_over:
        hand_over()
    return list(values_of(worker).values()) == list(values_of(trainer).values())


def test_wrappers_do_not_change_names(cluster):
    assert cluster.run_torch(1, wrapped, cluster.address, backend="gloo") == [True]


def sharded(rank, master, dtype, has_revision):
    model, mesh = Language(0), init_device_mesh("cpu", (3,))
    fully_shard(model.body, mesh=mesh)
    fully_shard(model, mesh=mesh)
    published = []
    with Publisher.open(model, master, dtype=dtype) as publisher:
        for taken in has_revision:
            train(model)
            with torch.no_grad():
                model(torch.arange(8))  # It leaves the root's parameters gathered.
            publisher.publish()
            published.append(values_of(model))
            assert taken.wait(PATIENCE_S)
    return published


@pytest.mark.parametrize(("backend", "dtype"), [("gloo", None), ("ferrule", torch.bfloat16)])
def test_fsdp_publishes_its_shards(cluster, backend, dtype):
    worker, has_revision = Language(1).to(dtype), [context.Event() for _ in range(2)]
    ranks = cluster.spawn_torch(3, sharded, cluster.address, dtype, has_revision, backend=backend)
    received = []
    with Subscriber.open(worker, cluster.address) as subscriber:
        for taken in has_revision:
            assert subscriber.update(PATIENCE_S)
            received.append(values_of(worker))
            taken.set()
    published, *_ = [rank.result() for rank in ranks]
    for sent, got in zip(published, received, strict=True):
        worker.load_state_dict({name: torch.tensor(each) for name, (_, each) in sent.items()})
        assert got == values_of(worker)
    assert received[0] != received[1]


def badly_sharded(rank, master):
    def shard(*shape, **options):
        names = ("replicas", "shards")[-len(shape) :]
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        return fully_shard(nn.Linear(4, 4, bias=False), mesh=mesh, **options)

    for model in (shard(1, 2), shard(2, shard_placement_fn=lambda _: Shard(1))):
        with pytest.raises(ferrule.InvalidArgument, match='"weight" is placed as'):
            Publisher.open(model, master)
    with pytest.raises(ferrule.InvalidArgument, match="mesh decides"):
        Publisher.open(shard(2), master, shard=rank, shards=2)
    with pytest.raises(ferrule.InvalidArgument, match="whole tensors"):
        Subscriber.open(shard(2), master)
    with pytest.raises(ferrule.InvalidArgument, match="use `fully_shard`"):
        first = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
        Publisher.open(first, master)
    with Publisher.open(model := nn.Linear(4, 4), master, topic=str(rank)) as publisher:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(ferrule.InvalidArgument, match="is now .* in shards"):
            publisher.publish()


def test_other_shardings_are_refused(cluster):
    cluster.run_torch(2, badly_sharded, cluster.address, backend="gloo")


@pytest.mark.parametrize(
    "worker",
    [nn.Linear(3, 4, bias=False), nn.Linear(4, 3, bias=False, dtype=torch.bfloat16)],
    ids=["shape", "type"],
)
def test_a_mismatch_writes_nothing(cluster, worker):
    before = values_of(worker)
    with connected(cluster.address, nn.Linear(4, 3, bias=False), worker, peer_timeout=1) as call:
        with pytest.raises(ferrule.Mismatch, match='"weight: '):
            call()
    assert values_of(worker) == before


def with_buffer(buffer):
    model = nn.Module()
    model.register_buffer("table", buffer)
    return model


@pytest.mark.parametrize("kind", [Publisher, Subscriber])
def test_open_refuses_bad_input(cluster, kind):
    packed = nn.Linear(2, 2)
    packed._packed_params = object()
    for model, dtype, words in [
        (nn.Linear(2, 2).state_dict(), None, "not a torch.nn.Module"),
        (nn.ReLU(), None, "no parameter"),
        (nn.LazyLinear(2), None, '"weight" has no shape yet'),
        (nn.Linear(2, 2, device="meta"), None, '"weight" .* on meta'),
        (with_buffer(torch.eye(2).to_sparse()), None, '"table" is no dense tensor'),
        (packed, None, "quantised"),
        (nn.Linear(2, 2), torch.int8, "`dtype`"),
        (nn.Linear(2, 2), "bfloat16", "`dtype`"),
    ]:
        with pytest.raises(ferrule.InvalidArgument, match=words):
            kind.open(model, cluster.address, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (nn.Module.double, r'"embedding.weight" was float32\[50, 16\] .* now float64'),
        (lambda model: model.body.pop(2), '"body.2.weight" .* now absent'),
        (lambda model: model.head.__init__(16, 50), '"head.weight" was absent or tied'),
    ],
)
def test_a_model_that_has_changed_is_refused(cluster, change, words):
    model = Language(0)
    with (
        Publisher.open(model, cluster.address) as publisher,
        Subscriber.open(model, cluster.address) as subscriber,
    ):
        change(model)
        for call in (publisher.publish, subscriber.update):
            with pytest.raises(ferrule.InvalidArgument, match=words):
                call()


def on_gpu(master, dtype):
    trainer, worker = Language(0).cuda(), Language(1).to(dtype)
    with (
        connected(master, trainer, worker, dtype=dtype) as hand_over,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        for device in ("cuda", "cuda", "cpu"):
            worker.to(device)
            # The weights have their values only once the stream has got through a long kernel.
            torch.cuda._sleep(BUSY_CYCLES)
            trainer.embedding.weight.data.add_(1)
            hand_over()
            assert values_of(worker) == values_of(copy.deepcopy(trainer).to(dtype))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_weights_on_a_gpu_wait_for_their_stream(cluster, dtype):
    cluster.spawn(on_gpu, cluster.address, dtype).result()
