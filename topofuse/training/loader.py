"""Which samples each step and rank gets, loaded ahead of time. The order follows from the seed and the step alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from topofuse.cache.feeding import ahead, feed
from topofuse.cache.frozen_layers import Collator
from topofuse.common import ranks
from topofuse.common.errors import LeftOut, UserError, explain, warn
from topofuse.model.batch import Batch, pack
from topofuse.model.inputs import Sample, blank
from topofuse.training import dealing

QUESTION_TOKENS = 50  # a guess at what a further question adds to a pack


class Loadable(Protocol):
    """A row of training data, before its media is opened."""

    @property
    def id(self) -> str: ...

    @property
    def clip(self) -> Hashable:
        """Equal for rows that show the same pixels."""

    @property
    def length(self) -> int:
        """A guess at its tokens."""


AnyRow = TypeVar("AnyRow", bound=Loadable)


@dataclass(frozen=True)
class Batching:
    steps: int
    batch_size: int  # rows per step, over all ranks
    micro_batch: int | None  # the most sequences in a forward pass, on each rank; None fills it to `budget`
    pack: bool
    max_tokens: int
    seed: int
    workers: int
    pack_size: int = 0  # the most rows in a pack; 0 is no limit
    budget: int = 0  # in the tokens that rows guess. A sequence that is longer runs alone.

    def room(self, length: int) -> int:
        """How many sequences of this guessed length may share a forward pass."""
        return self.micro_batch or max(self.budget // max(length, 1), 1)


@dataclass
class MicroBatch:
    samples: list[Sample]
    seed: int  # for its dropout
    last: bool  # whether the optimiser steps after it


@dataclass
class Outcomes:
    """What became of some rows, by their ids."""

    skipped: dict[str, str] = field(default_factory=dict)  # why each cannot be used
    left_out: dict[str, str] = field(default_factory=dict)  # why each does not train, though it is sound
    media: dict[str, str] = field(default_factory=dict)  # a mark of the media of each that trains


@dataclass
class Share:
    """One rank's part of a step."""

    micro_batches: list[MicroBatch]
    outcomes: Outcomes

    @property
    def samples(self) -> list[Sample]:
        return [sample for micro in self.micro_batches for sample in micro.samples]


@dataclass
class Step:
    """One step of the optimiser. Iterating over it gives this rank's micro-batches, on the device."""

    number: int  # from 1
    micro_batches: list[MicroBatch]  # this rank's
    clip_fraction: float  # of all the clips that the run meets, the fraction in these micro-batches

    # These describe the global batch, and are the same on every rank.
    ids: list[str]
    outcomes: Outcomes
    tokens: int
    answer_tokens: int  # at least 1, so that it can divide

    lr: float = 0.0
    collate: Callable[[Sequence[Sample]], Batch] | None = None
    gather: Callable[[int], list[int]] = ranks.gather
    totals: dict[Hashable, int] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Batch]:
        assert self.collate
        for micro in self.micro_batches:
            torch.manual_seed(micro.seed)
            yield replace(self.collate(micro.samples), is_last=micro.last)

    def total(self, count: Callable[[Sample], int], key: Hashable = None) -> int:
        """The sum of `count` over the samples of the global batch. Every rank must ask for it."""
        key = key or count
        if key not in self.totals:
            mine = sum(count(sample) for micro in self.micro_batches for sample in micro.samples)
            self.totals[key] = sum(self.gather(mine))
        return self.totals[key]

    def count(self, name: str) -> int:
        """The values of `per_token[name]` in the global batch that are not NaN: at least 1, so that it can divide."""

        def known(sample: Sample) -> int:
            return int(sample.per_token[name].isfinite().sum()) if name in sample.per_token else 0

        return max(self.total(known, key=name), 1)


def step_of(batch: Batch) -> Step:
    """A step of this one batch and no other rank, for a dry run."""
    micro = MicroBatch(list(batch.samples), seed=0, last=True)
    tokens = sum(len(sample.ids) for sample in batch.samples)
    return Step(1, [micro], 1.0, [], Outcomes(), tokens, max(len(batch.targets), 1), gather=lambda mine: [mine])


def check_batching(batching: Batching) -> None:
    if batching.batch_size % ranks.WORLD:
        below = batching.batch_size // ranks.WORLD * ranks.WORLD
        nearest = " or ".join(str(size) for size in (below, below + ranks.WORLD) if size)
        raise UserError(
            f"--batch-size {batching.batch_size} is global, and {ranks.WORLD} ranks do not divide it; use {nearest}"
        )


def _grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of equal keys, in order of first appearance."""
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return list(groups.values())


def _cut(groups: Iterable[list[int]], most: int) -> list[list[int]]:
    """Each group in pieces of even size, of at most `most` unless that is 0.

    A piece takes from all over its group, since files list a clip's questions kind by kind.
    """
    pieces = []
    for group in groups:
        count = math.ceil(len(group) / most) if most else 1
        pieces += [group[first::count] for first in range(count)]
    return pieces


class Dealer(Generic[AnyRow]):
    """Steps take their rows from an endless stream of shuffled epochs. With packing, a pack's rows stay together."""

    def __init__(
        self,
        rows: Sequence[AnyRow],
        load: Callable[[AnyRow], Sample],
        batching: Batching,
        mark: Callable[[AnyRow], str] | None = None,
    ) -> None:
        self.mark = mark
        self.rows = rows
        self.load = load
        self.batching = batching
        self.packs = _cut(_grouped(row.clip for row in rows), batching.pack_size) if batching.pack else None
        self.epoch = -1
        self.order = np.empty(0, int)  # of the rows in that epoch

        numbers: dict[Hashable, int] = {}
        self.clip_of = np.array([numbers.setdefault(row.clip, len(numbers)) for row in rows])
        self.last_step = self._last_steps(len(numbers))

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.batching.seed, epoch])
        if self.packs:
            return np.concatenate([self.packs[index] for index in rng.permutation(len(self.packs))])
        return rng.permutation(len(self.rows))

    def _last_steps(self, clips: int) -> np.ndarray:
        """For each clip, the last step that draws it, or 0. Only the last two epochs can hold that step."""
        draws = self.batching.steps * self.batching.batch_size
        epochs = math.ceil(draws / len(self.rows))
        last = np.zeros(clips, int)
        for epoch in range(max(epochs - 2, 0), epochs):
            first_draw = epoch * len(self.rows)
            order = self._shuffled(epoch)[: draws - first_draw]
            steps = (first_draw + np.arange(len(order))) // self.batching.batch_size + 1
            np.maximum.at(last, self.clip_of[order], steps)
        return last

    def draws(self) -> list[int]:
        """How often the run draws each row."""
        epochs, rest = divmod(self.batching.steps * self.batching.batch_size, len(self.rows))
        return (epochs + np.bincount(self._shuffled(epochs)[:rest], minlength=len(self.rows))).tolist()

    def _index(self, draw: int) -> int:
        """Which row is at this position of the stream."""
        epoch, offset = divmod(draw, len(self.rows))
        if epoch != self.epoch:
            self.order = self._shuffled(epoch)
            self.epoch = epoch
        return self.order[offset]

    def _indices(self, step: int) -> list[int]:
        size = self.batching.batch_size
        return [self._index(draw) for draw in range((step - 1) * size, step * size)]

    def drawn(self, step: int) -> list[AnyRow]:
        """The global batch of a step."""
        return [self.rows[index] for index in self._indices(step)]

    def deal(self, rows: Sequence[AnyRow], rank: int, world: int) -> list[list[list[int]]]:
        """A rank's micro-batches, each a list of sequences, each a list of positions in `rows`."""
        if self.batching.pack:
            sequences = _cut(_grouped(row.clip for row in rows), self.batching.pack_size)
        else:
            sequences = [[position] for position in range(len(rows))]
        lengths = [rows[first].length + QUESTION_TOKENS * len(others) for first, *others in sequences]

        mine = []
        for number, seats in enumerate(dealing.deal(lengths, world, self.batching.room)):
            seat = world - 1 - rank if number % 2 else rank  # back and forth, so that no rank always loads the most
            mine.append([sequences[index] for index in seats[seat]])
        return mine

    def _load_sequence(self, rows: Sequence[AnyRow], outcomes: Outcomes) -> list[Sample]:
        """One row's sample, or the rows of one clip as packs. Adds what becomes of each to `outcomes`."""
        most = self.batching.max_tokens
        loaded = []
        for row in rows:
            try:
                sample = self.load(row)
                mark = self.mark(row) if self.mark else ""
            except LeftOut as reason:
                outcomes.left_out[row.id] = str(reason)
                continue
            except (UserError, OSError) as error:
                outcomes.skipped[row.id] = explain(error)
                continue
            if len(sample.ids) > most:  # cutting would lose the answer, or break the images
                outcomes.skipped[row.id] = f"{len(sample.ids)} tokens, over --max-tokens {most}"
            else:
                outcomes.media[row.id] = mark
                loaded.append(sample)
        return pack(loaded, most)

    def __call__(self, step: int) -> Share:
        """Runs in a loader worker."""
        rows = self.drawn(step)
        clips = self.clip_of[self._indices(step)]
        uses = Counter(clips)
        dealt = self.deal(rows, ranks.RANK, ranks.WORLD)
        micro_batches = []
        outcomes = Outcomes()
        for number, sequences in enumerate(dealt, 1):
            samples = []
            for positions in sequences:
                loaded = self._load_sequence([rows[position] for position in positions], outcomes)
                clip = clips[positions[0]]
                twice_in_step = uses[clip] > len(positions) or len(loaded) > 1
                for sample in loaded:
                    sample.recurs = bool(twice_in_step or self.last_step[clip] > step)
                    _ = sample.pixels  # hashed here, off the training loop
                samples += loaded

            # Dropout follows from a micro-batch's first row, whichever rank gets it.
            first_draw = (step - 1) * len(rows) + (sequences[0][0] if sequences else 0)
            seed = int(np.random.SeedSequence([self.batching.seed, first_draw]).generate_state(1)[0])
            micro_batches.append(MicroBatch(samples or [blank()], seed, last=number == len(dealt)))
        return Share(micro_batches, outcomes)


def _warn_of_split_packs(dealer: Dealer) -> None:
    sizes = {len(members) for members in dealer.packs or []}
    if len(sizes) != 1 or ranks.RANK > 0:
        return
    if sizes == {1}:
        warn("--pack has no effect, since no two rows show the same media")
        return
    whole = sizes.pop() * ranks.WORLD
    if dealer.batching.batch_size % whole:
        warn(f"--pack saves most with a --batch-size that is a multiple of {whole}: whole clips on every rank")


def steps(dealer: Dealer, done: int, collate: Collator | None = None) -> Iterator[Step]:
    """The steps after the first `done`. A row that `load` refuses with a UserError is skipped and reported.

    Given the loop's `collate`, the workers also do its work on pixels, and its reads and writes leave the loop.
    """
    batching = dealer.batching
    _warn_of_split_packs(dealer)
    all_clips = int(np.count_nonzero(dealer.last_step))

    numbers = range(done + 1, batching.steps + 1)
    if collate:
        shares = feed(collate.model, dealer, numbers, batching.workers, collate.frozen)
    else:
        shares = ahead(dealer, numbers, batching.workers)
    for number, share in zip(numbers, shares, strict=True):
        mine = [sample for sample in share.samples if sample.frames or sample.answer.any()]
        my_tokens = sum(len(sample.ids) for sample in mine)
        my_answer_tokens = sum(int(sample.answer.sum()) for sample in mine)
        by_rank, tokens, answer_tokens = zip(*ranks.gather((share.outcomes, my_tokens, my_answer_tokens)), strict=True)

        ids = [row.id for row in dealer.drawn(number)]
        outcomes = Outcomes()
        for kind, found in vars(outcomes).items():
            found.update({name: vars(part)[kind][name] for name in ids for part in by_rank if name in vars(part)[kind]})
        my_clips = len({tuple(sample.pixels) for sample in mine})
        counts = (sum(tokens), max(sum(answer_tokens), 1))
        yield Step(number, share.micro_batches, my_clips / all_clips, ids, outcomes, *counts, collate=collate)
