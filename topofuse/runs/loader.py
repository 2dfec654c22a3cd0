"""Which samples each step and rank gets, loaded ahead of time. The order follows from the seed and the step alone."""

import argparse
import atexit
import ctypes
import multiprocessing
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np
from torch.utils.data import DataLoader, Dataset

from topofuse.backbones.base import Backbone
from topofuse.common import ranks
from topofuse.common.errors import UserError, warn
from topofuse.common.workers import end_with_parent
from topofuse.model.inputs import Sample, blank
from topofuse.model.packing import pack


class Loadable(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def clip(self) -> Hashable:
        """Equal for rows that show the same pixels."""

    @property
    def length(self) -> int:
        """A guess at its tokens, made without opening any media."""


Loaded = TypeVar("Loaded")
Row = TypeVar("Row", bound=Loadable)


@dataclass
class MicroBatch:
    samples: list[Sample]
    seed: int  # for its dropout
    last: bool  # of its step


@dataclass
class Step:
    number: int  # from 1
    micro_batches: list[MicroBatch]  # this rank's
    share: float  # of all the clips that the run meets, how much these hold
    # The rest describes the global batch, and is the same on every rank.
    ids: list[str]
    skipped: dict[str, str]  # id -> why
    tokens: int
    answer_tokens: int


def _start_worker(leaving: ctypes.c_bool, _: int) -> None:
    """A scheduler sends SIGTERM to every process of a job. Workers outlast it, so that the trainer can save."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if leaving.value else None)
    end_with_parent()


def ahead(load: Callable[[Any], Loaded], things: Sequence[Any], workers: int) -> Iterator[Loaded]:
    """`map(load, things)`, computed a little in advance by worker processes."""
    leaving = multiprocessing.RawValue(ctypes.c_bool)
    atexit.register(setattr, leaving, "value", True)  # SIGTERM is also how Python ends its workers when it exits
    start = partial(_start_worker, leaving)
    return iter(DataLoader(cast(Dataset, things), None, collate_fn=load, num_workers=workers, worker_init_fn=start))


def check_flags(args: argparse.Namespace, backbone: Backbone) -> None:
    if args.batch_size % ranks.WORLD:
        below = args.batch_size // ranks.WORLD * ranks.WORLD
        nearest = " or ".join(str(size) for size in (below, below + ranks.WORLD) if size)
        raise UserError(
            f"--batch-size {args.batch_size} is global, and {ranks.WORLD} ranks do not divide it; use {nearest}"
        )
    if args.pack and backbone.recurrent:
        raise UserError(f"--pack: no mask keeps questions apart in the linear attention of {args.model}; leave it out")


def _grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of equal keys, in order of first appearance."""
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return list(groups.values())


class Plan(Generic[Row]):
    """Steps take their rows from an endless stream of shuffled epochs. Under --pack a clip's rows stay together."""

    def __init__(self, rows: Sequence[Row], load: Callable[[Row], Sample], args: argparse.Namespace) -> None:
        self.rows, self.load, self.args = rows, load, args
        self.packs = _grouped(row.clip for row in rows) if args.pack else None
        self.epochs: dict[int, np.ndarray] = {}

    def row(self, draw: int) -> Row:
        epoch, offset = divmod(draw, len(self.rows))
        if epoch not in self.epochs:
            order = np.random.default_rng([self.args.seed, epoch]).permutation(len(self.packs or self.rows))
            self.epochs = {epoch: np.concatenate([self.packs[i] for i in order]) if self.packs else order}
        return self.rows[self.epochs[epoch][offset]]

    def drawn(self, step: int) -> list[Row]:
        return [self.row(draw) for draw in range((step - 1) * self.args.batch_size, step * self.args.batch_size)]

    def deal(self, rows: Sequence[Row], rank: int, world: int) -> list[list[list[int]]]:
        """A rank's micro-batches, each a list of sequences, each a list of places in `rows`.

        Longest first. So a micro-batch needs little padding, and ranks, which wait for each other after every backward
        pass, have about as much to do in each.
        """
        sequences = _grouped(row.clip if self.args.pack else place for place, row in enumerate(rows))
        sequences.sort(key=lambda places: (-rows[places[0]].length, -len(places)))
        passes = -(-len(sequences) // (world * self.args.micro_batch))
        chunks = np.array_split(np.arange(len(sequences)), passes * world)
        turns = [turn * world + (world - 1 - rank if turn % 2 else rank) for turn in range(passes)]
        return [[sequences[i] for i in chunks[turn]] for turn in turns]

    def _sample(self, row: Row) -> Sample:
        sample = self.load(row)
        if len(sample.ids) > self.args.max_tokens:  # cutting would lose the answer, or break the images
            raise UserError(f"{len(sample.ids)} tokens, over --max-tokens {self.args.max_tokens}")
        return sample

    def __call__(self, step: int) -> tuple[list[MicroBatch], dict[str, str]]:
        """This rank's part of a step, and the rows that it had to skip. Runs in a loader worker."""
        rows, micro_batches, skipped = self.drawn(step), list[MicroBatch](), {}
        dealt = self.deal(rows, ranks.RANK, ranks.WORLD)
        for sequences in dealt:
            kept: list[Sample] = []
            for places in sequences:
                loaded = []
                for row in (rows[place] for place in places):
                    try:
                        loaded.append(self._sample(row))
                    except (UserError, OSError) as error:
                        skipped[row.id] = str(error)
                kept += pack(loaded, self.args.max_tokens)
            for sample in kept:
                _ = sample.pixels  # hashed here, off the training loop
            first = (step - 1) * len(rows) + (sequences[0][0] if sequences else 0)
            seed = int(np.random.SeedSequence([self.args.seed, first]).generate_state(1)[0])
            micro_batches.append(MicroBatch(kept or [blank()], seed, len(micro_batches) + 1 == len(dealt)))
        return micro_batches, skipped


def steps(rows: Sequence[Row], load: Callable[[Row], Sample], args: argparse.Namespace, done: int) -> Iterator[Step]:
    """Steps done + 1 to args.steps. A row that `load` refuses with a UserError is skipped and reported."""
    plan, numbers = Plan(rows, load, args), range(done + 1, args.steps + 1)
    clips = len({plan.row(draw).clip for draw in range(min(len(rows), args.steps * args.batch_size))})
    sizes = {len(pack) for pack in plan.packs or []}
    if len(sizes) == 1 and args.batch_size % (whole := sizes.pop() * ranks.WORLD) and ranks.RANK == 0:
        warn(f"--pack saves most with a --batch-size that is a multiple of {whole}: whole clips on every rank")
    for number, (micro_batches, skipped) in zip(numbers, ahead(plan, numbers, args.workers), strict=True):
        mine = [sample for micro in micro_batches for sample in micro.samples if sample.answer.any()]
        counts = skipped, sum(len(sample.ids) for sample in mine), sum(int(sample.answer.sum()) for sample in mine)
        reasons, tokens, answer_tokens = zip(*ranks.gather(counts), strict=True)
        ids = [row.id for row in plan.drawn(number)]
        skipped = {name: part[name] for name in ids for part in reasons if name in part}
        share = len({tuple(sample.pixels) for sample in mine}) / clips
        yield Step(number, micro_batches, share, ids, skipped, sum(tokens), sum(answer_tokens))
