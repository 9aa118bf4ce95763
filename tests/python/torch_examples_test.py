"""The examples, started as their first lines say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(*command):
    return subprocess.check_output([sys.executable, *command], text=True)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_under_torchrun(kind):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    text = output_of(*launcher, EXAMPLES / "torchrun_train.py", kind)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", text)]
    assert losses[-1] < losses[0] / 10


@pytest.mark.timeout(900)
def test_diloco_on_gpt2():
    pytest.importorskip("transformers")
    text = output_of(EXAMPLES / "diloco_gpt2_churn.py")
    first, *_, last = (float(loss) for loss in re.findall(r"^a: .*held-out loss (\S+)", text, re.M))
    hashes = dict(re.findall(r"^(\w): weights (\w+)", text, re.M))
    assert last < first - 0.1 and hashes.keys() == {"a", "c"} and hashes["a"] == hashes["c"]
    assert all(f"mean of {names}," in text for names in ("a b", "a", "a c"))
