"""A trainer fine-tunes distilgpt2 in float32, and publishes it to workers that run it in bfloat16.

python examples/publish_gpt2.py

That runs it all on this host: workers a and b begin, b is killed, and c joins. To start the parts
yourself, set FERRULE_MASTER and pass `trainer`, or `worker --name NAME` any number of times.
"""

import argparse
import contextlib
import hashlib
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferrule
from ferrule.torch import Publisher, Subscriber

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("role", nargs="?", choices=["trainer", "worker"])
parser.add_argument("--name", default="worker")
parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
parser.add_argument("--text", type=Path, help="by default the Python language reference")
parser.add_argument("--prompt", default="A class is")
parser.add_argument("--revisions", type=int, default=4, help="the first is the model as loaded")
parser.add_argument("--steps", type=int, default=5, help="from one revision to the next")
parser.add_argument("--length", type=int, default=64, help="tokens in a batch")
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--pause", action="store_true", help="wait for Enter after each revision")
flags = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


def digest_of(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().bfloat16().cpu().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()[:8]


def train() -> None:
    text = (
        flags.text.read_text("utf-8-sig", "replace") if flags.text else "\n".join(topics.values())
    )
    tokens = AutoTokenizer.from_pretrained(flags.model)(text, verbose=False)["input_ids"]
    if len(tokens) < flags.length:
        parser.error(f"the text has {len(tokens)} tokens, and needs {flags.length}")
    lines = torch.tensor(tokens, device=device).unfold(0, flags.length, flags.length)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr, fused=True)
    megabytes = sum(each.numel() for each in model.parameters()) * 2 / 1e6

    with Publisher.open(model, topic="gpt2", name="trainer", dtype=torch.bfloat16) as publisher:
        while publisher.revision < flags.revisions:
            for _ in range(flags.steps if publisher.revision > 0 else 0):
                batch = lines[torch.randint(len(lines), (1,))]
                model(batch, labels=batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            start = time.perf_counter()
            publisher.publish()
            seconds = time.perf_counter() - start
            print(
                f"trainer: revision {publisher.revision}, weights {digest_of(model)}, "
                f"{megabytes:.1f} MB published in {seconds:.2f} s",
                flush=True,
            )
            if flags.pause:
                input()


def work() -> None:
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    prompt = tokenizer(flags.prompt, return_tensors="pt").to(device)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.bfloat16).to(device)

    with Subscriber.open(model, topic="gpt2", name=flags.name) as subscriber:
        while subscriber.revision < flags.revisions:
            # A worker with requests to serve would call `update()` between them, and not wait.
            subscriber.update(timeout=math.inf)
            tokens = model.generate(
                **prompt,
                max_new_tokens=16,
                no_repeat_ngram_size=2,
                pad_token_id=tokenizer.eos_token_id,
            )
            print(
                f"{flags.name}: revision {subscriber.revision}, weights {digest_of(model)}, "
                f"{subscriber.bytes_received / 1e6:.2f} MB received so far: "
                f"{tokenizer.decode(tokens[0])!r}",
                flush=True,
            )


def show(process: subprocess.Popen[str]) -> None:
    line = process.stdout.readline() if process.stdout else ""
    if not line:
        sys.exit("a process ended early")
    print(line, end="", flush=True)


def run_all() -> None:
    with ferrule.Master("127.0.0.1:0") as master, contextlib.ExitStack() as cleanup:
        threads = str(max(len(os.sched_getaffinity(0)) // 2, 1))
        environment = {"OMP_NUM_THREADS": threads, **os.environ, "FERRULE_MASTER": master.address}
        environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # Three at once would garble the output.

        def start(*arguments: str) -> subprocess.Popen[str]:
            command = [sys.executable, __file__, *sys.argv[1:], *arguments]
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            cleanup.callback(process.kill)
            return process

        # The trainer pauses, so that every worker shows every revision.
        trainer = start("trainer", "--pause")
        workers = {name: start("worker", "--name", name) for name in "ab"}
        for revision in range(1, flags.revisions + 1):
            show(trainer)
            if revision == 3:
                print("Killing b, and starting c", flush=True)
                workers.pop("b").kill()
                workers["c"] = start("worker", "--name", "c")
            for worker in workers.values():
                show(worker)
            print(file=trainer.stdin, flush=True)
        if any(process.wait() for process in (trainer, *workers.values())):
            sys.exit("a process failed")


{"trainer": train, "worker": work, None: run_all}[flags.role]()
