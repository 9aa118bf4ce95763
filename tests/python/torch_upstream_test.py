"""PyTorch's own suite for backends, from the installed package.

Tests that need a GPU, that PyTorch has disabled, or that are of another backend skip themselves.
"""

import inspect
import os
import re

from support import context

os.environ |= {"BACKEND": "ferrule", "WORLD_SIZE": "8"}

from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402

for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add("ferrule")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

# The suite keeps these for the backends that it knows by name, and they hold for this one too.
ALSO_OURS = re.compile(
    r"test_(all_reduce_coalesced_(full_group_|group_)?(max|min|product|sum)"
    r"|all_to_all(_single_(un)?equal_split)?(_complex|_full_group|_group)?"
    r"|get_future|sparse_all_reduce_sum|batch_isend_irecv_gloo(_tags)?"
    r"|all_gather_object_(default_pg|subgroup)|scatter_object_list|gather_object(_subgroup)?)"
)


def in_environment(environment, target, arguments, keywords):
    os.environ |= environment
    target(*arguments, **keywords)


def forked_process(target, name, args, kwargs):
    """The suite passes its folders through the environment, which the fork server does not."""
    arguments = (dict(os.environ), target, args, kwargs)
    return context.Process(target=in_environment, name=name, args=arguments)


class TestUpstream(
    distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase
):
    def setUp(self):
        super().setUp()
        # Those on a part of the ranks ask for 8.
        os.environ["WORLD_SIZE"] = "8" if re.search(r"(?<!full)_group", self.id()) else "4"
        self._start_processes(forked_process)


for name in filter(ALSO_OURS.fullmatch, dir(TestUpstream)):
    bare = inspect.unwrap(getattr(TestUpstream, name))
    vars(bare).pop("_skipped_reason", None)
    bare.__unittest_skip__ = False
    setattr(TestUpstream, name, bare)
