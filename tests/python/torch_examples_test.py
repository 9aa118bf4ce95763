"""The examples, started as their first lines say."""

import pytest
from user_programs import ROOT, check_torchrun_train, run_diloco_gpt2


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_under_torchrun(kind):
    check_torchrun_train(ROOT / "examples", kind)


@pytest.mark.timeout(900)
def test_diloco_on_gpt2():
    pytest.importorskip("transformers")
    assert run_diloco_gpt2(ROOT / "examples") > 0.25
