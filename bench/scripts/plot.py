#!/usr/bin/env python3
"""Draws the ratios in JSON files of compare.py, with a panel for each number of peers."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", nargs="+", type=Path)
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--row", type=int, default=0, help="which of Ferrule's variants, from 0")
options = parser.parse_args()

results = [each for path in options.results for each in json.loads(path.read_text())["results"]]
groups = sorted({result["peers"] for result in results})
figure, panels = plt.subplots(
    1, len(groups), figsize=(3.6 * len(groups), 3.4), sharey=True, squeeze=False
)
for peers, panel in zip(groups, panels[0], strict=True):
    ratios = {
        result["bytes"]: result["rows"][options.row]["ratios"]
        for result in results
        if result["peers"] == peers
    }
    for index, rival in enumerate(("OpenMPI", "Gloo", "PCCL", "raw", "floor")):
        sizes = sorted(size for size in ratios if rival in ratios[size])
        if not sizes:
            continue
        low, median, high = (
            [ratios[size][rival][key] for size in sizes] for key in ("min", "median", "max")
        )
        panel.plot(sizes, median, "o-", color=f"C{index}", label=rival)
        panel.fill_between(sizes, low, high, color=f"C{index}", alpha=0.2)
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set(title=f"{peers} peers", xscale="log", yscale="log", ylim=(0.25, 16))
    panel.set_xticks([4, 4 << 10, 4 << 20, 1 << 30], ["4 B", "4 KiB", "4 MiB", "1 GiB"])
    panel.set_yticks([0.25, 0.5, 1, 2, 4, 8, 16], ["0.25", "0.5", "1", "2", "4", "8", "16"])
    panel.minorticks_off()
panels[0][0].set_ylabel("Their time over Ferrule's")
panels[0][0].legend()
figure.tight_layout()
figure.savefig(options.output, dpi=90)
