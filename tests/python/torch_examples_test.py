"""The examples, started as their first lines say."""

import re

import pytest
from user_programs import ROOT, check_torchrun_train, output_of, run_diloco_gpt2


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_under_torchrun(kind):
    check_torchrun_train(ROOT / "examples", kind)


@pytest.mark.timeout(900)
def test_diloco_on_gpt2():
    pytest.importorskip("transformers")
    assert run_diloco_gpt2(ROOT / "examples") > 0.25


@pytest.mark.timeout(900)
def test_publishing_gpt2():
    pytest.importorskip("transformers")
    text = output_of(ROOT / "examples/publish_gpt2.py", "--steps=1", "--length=16")
    lines = re.findall(r"^(\w+): revision (\d), weights (\w+)", text, re.M)
    published = {revision: weights for name, revision, weights in lines if name == "trainer"}
    assert len(set(published.values())) == 4
    assert all(weights == published[revision] for _, revision, weights in lines)
    seen = {name + revision for name, revision, _ in lines if name != "trainer"}
    assert seen == {"a1", "a2", "a3", "a4", "b1", "b2", "c3", "c4"}
