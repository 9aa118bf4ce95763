"""Trains with an elastic optimiser while peers are killed, frozen, sent away and started.

    build/python/bin/python tests/python/elastic_soak.py overlap --seconds 60 --seed 1

It fails if peers disagree about the weights of a step, if a loop's own call or scheduler is out of
step, if a sample is used twice, if a peer raises, or if the run stands still.
"""

import argparse
import collections
import hashlib
import itertools
import logging
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import torch
from elastic_support import ALL_METHODS, draw, wrap
from support import Cluster, eventually
from torch import nn

import ferrule
from ferrule.torch import ElasticSampler

PEERS, PEER_TIMEOUT_S = 5, 1


def train(flags, master, folder, number):
    method = flags.method
    logging.getLogger("ferrule").setLevel(logging.ERROR)
    torch.manual_seed(number)
    # Only large gradients overlap, and only a large state moves in the background.
    width = 1100 if method == "averaging" else 520 if flags.background else 300
    layers = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 4)
    model = nn.Sequential(*layers)
    inner = torch.optim.Adam(model.parameters(), 1e-4)
    options = {"peer_timeout": PEER_TIMEOUT_S, "may_found": number == 0}
    if is_timed := method == "timed":
        options["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9999)
    log = (folder / f"{number}.log").open("w", buffering=1)
    with wrap(method, model, inner, master, **options) as trainer, log:
        if not is_timed:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer, 0.9999)
        for sample in ElasticSampler(range(2**40), trainer, shuffle=False):
            if (folder / f"{number}.leave").exists():
                return
            inputs, before = draw(sample, 4), trainer.steps
            trainer.zero_grad()
            (model(inputs) - inputs).square().mean().backward()
            trainer.step()
            if is_timed:  # A round may end at any moment, and a saved state is of one moment.
                saved = trainer.state_dict()
                digest = hashlib.sha256(saved["outer_weights"].numpy()).hexdigest()[:16]
                log.write(f"{saved['steps']} {digest} -1\n")
                continue
            scheduler.step()
            extremes = torch.tensor([trainer.steps, -trainer.steps])
            try:
                if not flags.without_calls:
                    trainer.communicator.all_reduce(extremes, "max", on_peer_loss="retry")
            except (ferrule.OutcomeUnknown, ferrule.Closed):
                continue  # It was evicted, and the next step joins again.
            assert extremes.abs().tolist() == [scheduler.last_epoch] * 2
            weights = trainer.state_dict().get("outer_weights", model[2].weight.detach())
            digest = hashlib.sha256(weights.numpy()).hexdigest()[:16]
            was_used = trainer.steps == before + 1
            log.write(f"{trainer.steps} {digest} {sample if was_used else -1}\n")


def read_logs(folder):
    lines = (line for file in folder.glob("*.log") for line in file.read_text().split("\n")[:-1])
    return [(int(step), digest, int(sample)) for step, digest, sample in map(str.split, lines)]


def churn(cluster, flags, dice):
    """Returns the number of peers that it started."""
    peers, numbers = {}, itertools.count()

    def start():
        number = next(numbers)
        peers[number] = cluster.spawn(train, flags, cluster.address, cluster.folder, number)

    def is_going_on(step):
        return lambda: any(each[0] > step for each in read_logs(cluster.folder))

    start()
    eventually(is_going_on(0))
    end = time.monotonic() + flags.seconds
    while time.monotonic() < end:
        time.sleep(dice.random() * (1 if flags.background else 0.25))
        for number in [each for each, peer in peers.items() if not peer.process.is_alive()]:
            peers.pop(number).result()
        if len(peers) < PEERS:
            start()
            continue
        # The founder stays, so that a member is always left.
        number, fate = dice.choice(list(peers)[1:]), dice.random()
        process = peers[number].process
        if fate < 0.6:
            peers.pop(number).process.kill()
        elif fate < 0.9:
            (cluster.folder / f"{number}.leave").touch()
        elif (log := cluster.folder / f"{number}.log").exists() and log.stat().st_size:
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(1.5 * PEER_TIMEOUT_S)
            if process.is_alive():
                os.kill(process.pid, signal.SIGCONT)
    eventually(is_going_on(max(read_logs(cluster.folder))[0]))
    return next(numbers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=ALL_METHODS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--background", action="store_true", help="joiners download meanwhile")
    parser.add_argument("--without-calls", action="store_true", help="of the loop's own")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            peers = churn(cluster, flags, random.Random(flags.seed))
        finally:
            cluster.close()
        records = read_logs(Path(folder))
    versions = collections.Counter(step for step, _ in {record[:2] for record in records})
    assert max(versions.values()) == 1, f"the peers disagree at step {versions.most_common(1)}"
    samples = [sample for *_, sample in records if sample >= 0]
    assert len(set(samples)) == len(samples), "a sample was used twice"
    print(f"{peers} peers made {max(versions)} steps on {len(samples)} samples")


if __name__ == "__main__":
    main()
