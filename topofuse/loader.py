"""Which samples each step and rank gets, loaded ahead of time. The order follows from the seed and the step alone."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np
from torch.utils.data import DataLoader, Dataset

from topofuse import ranks, samples
from topofuse.errors import UserError
from topofuse.samples import Sample


class Identified(Protocol):
    @property
    def id(self) -> str: ...


Loaded = TypeVar("Loaded")
Row = TypeVar("Row", bound=Identified)


@dataclass
class Step:
    number: int  # from 1
    micro_batches: list[tuple[int, list[Sample]]]  # this rank's, each with the seed for its dropout
    # The rest describes the global batch, and is the same on every rank.
    ids: list[str]
    skipped: dict[str, str]  # id -> why
    tokens: int
    answer_tokens: int


def ahead(load: Callable[[Any], Loaded], things: Sequence[Any], workers: int) -> Iterator[Loaded]:
    """`map(load, things)`, computed a little in advance by worker processes."""
    return iter(DataLoader(cast(Dataset, things), batch_size=None, collate_fn=load, num_workers=workers))


def micro_batch_count(args: argparse.Namespace) -> int:
    """Forward passes per rank and step. Refuses a global batch that the ranks cannot share equally."""
    if args.batch_size % ranks.WORLD:
        below = args.batch_size // ranks.WORLD * ranks.WORLD
        nearest = " or ".join(str(size) for size in (below, below + ranks.WORLD) if size)
        raise UserError(
            f"--batch-size {args.batch_size} is global, and {ranks.WORLD} ranks do not divide it; use {nearest}"
        )
    return -(-args.batch_size // ranks.WORLD // args.micro_batch)


@lru_cache(maxsize=2)
def _epoch(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclass
class _Draws(Dataset, Generic[Row]):
    """The endless stream of shuffled epochs. An item is (row id, its sample or why it has none)."""

    rows: Sequence[Row]
    load: Callable[[Row], Sample]
    seed: int
    max_tokens: int

    def __getitem__(self, draw: int) -> tuple[str, Sample | str]:
        epoch, offset = divmod(draw, len(self.rows))
        row = self.rows[_epoch(self.seed, epoch, len(self.rows))[offset]]
        try:
            sample = self.load(row)
        except (UserError, OSError) as error:
            return row.id, str(error)
        if len(sample.ids) > self.max_tokens:  # cutting would lose the answer, or break the images
            return row.id, f"{len(sample.ids)} tokens, over --max-tokens {self.max_tokens}"
        return row.id, sample


def steps(rows: Sequence[Row], load: Callable[[Row], Sample], args: argparse.Namespace, done: int) -> Iterator[Step]:
    """Steps done + 1 to args.steps. A row that `load` refuses with a UserError is skipped and reported."""
    share = args.batch_size // ranks.WORLD
    firsts = [step * args.batch_size + ranks.RANK * share for step in range(done, args.steps)]
    loader = DataLoader(
        _Draws(rows, load, args.seed, args.max_tokens), batch_sampler=[[*range(i, i + share)] for i in firsts],
        collate_fn=list, num_workers=args.workers,
    )  # fmt: skip
    for number, (first, drawn) in enumerate(zip(firsts, loader, strict=True), done + 1):
        micro_batches = []
        for start in range(0, share, args.micro_batch):
            kept = [item for _, item in drawn[start : start + args.micro_batch] if isinstance(item, Sample)]
            seed = int(np.random.SeedSequence([args.seed, first + start]).generate_state(1)[0])
            micro_batches.append((seed, kept or [samples.blank()]))
        counts = [
            (name, item if isinstance(item, str) else (len(item.ids), int(item.answer.sum()))) for name, item in drawn
        ]
        everyone = [entry for part in ranks.gather(counts) for entry in part]
        sizes = [item for _, item in everyone if not isinstance(item, str)]
        skipped = {name: item for name, item in everyone if isinstance(item, str)}
        tokens, answer_tokens = sum(size for size, _ in sizes), sum(size for _, size in sizes)
        yield Step(number, micro_batches, [name for name, _ in everyone], skipped, tokens, answer_tokens)
