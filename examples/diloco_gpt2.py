"""One peer of a DiLoCo run that fine-tunes distilgpt2. Start any number, at any time.

FERRULE_MASTER=localhost python examples/diloco_gpt2.py --name a
"""

import argparse
import hashlib
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ferrule.torch import DiLoCo, ElasticSampler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", required=True)
parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
parser.add_argument("--text", type=Path, help="by default the Python language reference")
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("--inner-steps", type=int, default=10)
parser.add_argument("--length", type=int, default=128, help="tokens in a batch")
parser.add_argument("--min-peers", type=int, default=1)
parser.add_argument("--overlap", action="store_true")
parser.add_argument("--pause-at", type=int, metavar="STEP", help="wait for Enter there")
flags = parser.parse_args()

text = flags.text.read_text("utf-8-sig", "replace") if flags.text else "\n".join(topics.values())
tokens = AutoTokenizer.from_pretrained(flags.model)(text, verbose=False)["input_ids"]
if len(tokens) < 4 * flags.length:
    parser.error(f"the text has {len(tokens)} tokens, and needs {4 * flags.length}")
device = "cuda" if torch.cuda.is_available() else "cpu"
lines = torch.tensor(tokens, device=device).unfold(0, flags.length, flags.length)
# The same few lines, from all over the text, are held out on every peer.
lines = lines[torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))]
held_out, dataset = lines.tensor_split([min(len(lines) // 2, 4)])
seed = zlib.crc32(flags.name.encode())
torch.manual_seed(seed)  # For the dropout.
model = AutoModelForCausalLM.from_pretrained(flags.model).to(device)


def loss_of(batch: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(batch, labels=batch).loss
    return loss


@torch.no_grad()
def report(news: str) -> None:
    model.eval()
    print(f"{flags.name}: {news}, held-out loss {loss_of(held_out):.3f}", flush=True)
    model.train()


with DiLoCo(
    model,
    torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True),
    inner_steps=flags.inner_steps,
    outer_momentum=0.5,
    overlap=flags.overlap,
    quantize="int8",
    name=flags.name,
    rank_key=seed,  # A founder's rank decides its batches, so it must not depend on timing.
    min_peers=flags.min_peers,
) as optimizer:
    report(f"joined at step {optimizer.steps}")
    samples = iter(ElasticSampler(dataset, optimizer))
    while optimizer.steps < flags.rounds * flags.inner_steps:
        if optimizer.steps == flags.pause_at:
            input()
        loss_of(dataset[[next(samples)]]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if optimizer.steps % flags.inner_steps == 0:
            names = " ".join(sorted(peer.name for peer in optimizer.contributors))
            report(f"step {optimizer.steps}, mean of {names or 'nobody'}")

digest = hashlib.sha256()
for parameter in model.parameters():
    digest.update(parameter.detach().cpu().contiguous().view(torch.uint8).numpy())
print(f"{flags.name}: weights {digest.hexdigest()[:16]}")
