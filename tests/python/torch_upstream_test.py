"""PyTorch's own suite for backends, from the installed package. Tests that need a GPU or a certain
backend skip themselves.
"""

import os

from support import context

os.environ |= {"BACKEND": "ferrule", "WORLD_SIZE": "3"}

from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402

for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add("ferrule")

from torch.testing._internal.distributed import distributed_test  # noqa: E402


def in_environment(environment, target, arguments, keywords):
    os.environ |= environment
    target(*arguments, **keywords)


def forked_process(target, name, args, kwargs):
    """The suite passes its folders through the environment, which the fork server does not."""
    return context.Process(
        target=in_environment, name=name, args=(dict(os.environ), target, args, kwargs)
    )


class TestUpstream(
    distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase
):
    def setUp(self):
        super().setUp()
        self._start_processes(forked_process)
