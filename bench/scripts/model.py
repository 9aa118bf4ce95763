#!/usr/bin/env python3
"""Predicts the time of an all-reduce on warm links. `wan.py model` checks it against the lab."""

import argparse
import math
from dataclasses import dataclass

EARLY_BYTES = 8192  # Up to this size there is no vote.


@dataclass(frozen=True)
class Network:
    hop_s: float  # One way, with the time that both ends spend on a message.
    bytes_per_s: float  # Of one peer, each way: the link or the core, whichever is slower.


def all_reduce_seconds(algorithm: str, peers: int, bytes_: int, network: Network) -> float:
    rounds = math.ceil(math.log2(peers))
    share = 2 * (peers - 1) / peers
    hops, volume = {
        "doubling": (rounds, rounds),
        "halving": (2 * rounds, share),
        "ring": (2 * (peers - 1), share),
    }[algorithm]
    if bytes_ > EARLY_BYTES:
        hops += 1 + rounds  # A credit before, and the vote after.
    return hops * network.hop_s + volume * bytes_ / network.bytes_per_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hop-ms", type=float, default=0.05)
    parser.add_argument("--gbit", type=float, default=5)
    options = parser.parse_args()
    if options.hop_ms < 0 or options.gbit <= 0:
        parser.error("a hop cannot be negative, and a rate must be positive")
    network = Network(options.hop_ms / 1e3, options.gbit * 1e9 / 8)
    print("peers  4 B, doubling  256 MiB, ring  256 MiB, halving   (ms)")
    for peers in (16, 64, 256, 1024):
        cases = (("doubling", 4), ("ring", 256 << 20), ("halving", 256 << 20))
        times = (all_reduce_seconds(name, peers, bytes_, network) for name, bytes_ in cases)
        print(f"{peers:5}", *(f"{time * 1e3:14.1f}" for time in times))


if __name__ == "__main__":
    main()
