"""PyTorch's tensors in the plain Python API."""

import functools

import pytest
import torch
from torch.utils.data import DataLoader

import ferrule

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]


def in_place(device, comm):
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int64):
        whole = torch.full((1 << 16,), comm.rank + 1, dtype=dtype, device=device)
        comm.all_reduce(whole[8:])
        assert whole[7] == comm.rank + 1 and (whole[8:] == 3).all()
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        values, factor = torch.tensor([[1.5, -3], [0.25, 2]])[comm.rank], torch.tensor([2.0])
        small = values.to(device, dtype)
        comm.all_reduce(small, "premul_sum", factor=factor.to(dtype))
        assert small.float().tolist() == [3.5, -2]
    weight = torch.nn.Parameter(torch.full((4,), float(comm.rank), device=device))
    state = ferrule.SharedState({"weight": weight})
    weight.data = weight.data + 5  # The state follows the tensor to its new memory.
    comm.sync(state)
    assert (weight == 5).all()


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_are_used_where_they_lie(cluster, device):
    cluster.run(2, functools.partial(in_place, device))


def unusable(comm):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for tensor, words in [
        (torch.ones(2, 3).T, "not contiguous"),
        (torch.ones(1).expand(4), "not contiguous"),
        (torch._neg_view(torch.ones(4)), "negated"),
        (torch.ones(4).to_sparse(), "sparse"),
        (torch.ones(4, device="meta"), "meta"),
        (torch.ones(4, dtype=torch.bool), "bool"),
        (torch.ones(4).to(torch.float8_e5m2fnuz), "float8_e5m2fnuz"),
        (freed, "freed"),
    ]:
        with pytest.raises(ferrule.InvalidArgument, match=words):
            comm.all_reduce(tensor)


def test_an_unusable_tensor_is_an_error(cluster):
    cluster.run(1, unusable)


def loading(comm):
    loader = DataLoader(range(8), batch_size=2, num_workers=2, multiprocessing_context="fork")
    for _ in range(2):
        pending = comm.start.all_reduce(large := torch.ones(1 << 22))
        for batch in loader:
            expected = 2 * batch
            assert comm.all_reduce(batch).epoch == 1 and torch.equal(batch, expected)
        assert pending.wait().attempts == 1 and (large == 2).all()


def test_a_data_loader_forks_in_the_middle_of_an_operation(cluster):
    cluster.run(2, loading)
