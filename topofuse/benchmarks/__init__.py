"""The table of benchmarks, and `read`, which loads the questions of any of them.

Each benchmark is one file here, with its reader, its scorer and its averaging rule; `base.py` is the interface that
they fill in. Prompts and scores follow the protocol of the SpatialStack paper, and for MindCube its own.
"""

from pathlib import Path

import numpy as np

from topofuse.benchmarks import blink, custom, cvbench, mindcube, sparbench, synspat, vsibench
from topofuse.benchmarks.base import Benchmark
from topofuse.benchmarks.item import Item
from topofuse.common.errors import UserError

BENCHMARKS = {
    "vsibench": vsibench.BENCHMARK,
    "cvbench": cvbench.BENCHMARK,
    "mindcube": mindcube.BENCHMARK,
    "blink": blink.BENCHMARK,
    "sparbench": sparbench.BENCHMARK,
    "synspat": synspat.BENCHMARK,
    "custom": custom.BENCHMARK,
}


def read(benchmark: Benchmark, root: Path, split: str) -> list[Item]:
    """The items of a split, in the order of its files. An empty split and a repeated id are refused."""
    if not root.exists():
        raise UserError(f"--data {root} does not exist")
    averages = benchmark.average(lambda label: np.zeros(1))
    items: dict[str, Item] = {}
    for row, item in benchmark.read(root, split):
        if item.id in items:
            raise UserError(f"{row.where}: the id {item.id!r} is used twice")
        if item.task in averages:
            raise UserError(f"{row.where}: a task cannot be called {item.task!r}, which is the name of an average")
        items[item.id] = item
    if not items:
        raise UserError(f"--data {root} has no questions in the split {split!r}")
    return list(items.values())
