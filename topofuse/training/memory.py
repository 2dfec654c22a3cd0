"""The memory that a run will need on each GPU, estimated by tracing its step without weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from topofuse.backbones import linear_attention, window_attention
from topofuse.backbones.settings import read_config
from topofuse.cache.store import MEMORY_BYTES, TensorCache
from topofuse.common import ranks
from topofuse.common.errors import LeftOut, UserError, warn
from topofuse.common.json_files import Json
from topofuse.model.batch import Batch, pack
from topofuse.model.inputs import Sample
from topofuse.model.spec import ModelSpec
from topofuse.model.vlm import Vlm
from topofuse.training.loader import Batching, Loadable
from topofuse.training.optimizer import BUCKET, Optimizer
from topofuse.training.tracing import META, Tracer, tracing

GB = 10**9
CARDS = (80, 40, 24)  # GB
RUNTIME = 1.5 * GB  # an allowance for CUDA's context and the libraries' workspaces
MOST_RANKS = 64  # that are ever proposed


@dataclass(frozen=True)
class Setup:
    """The flags that decide a step's memory."""

    dtype: str
    ranks: int  # above 1, ZeRO-2
    micro_batch: int | None
    max_tokens: int
    activation_checkpointing: bool
    lora: bool


def on_a_gpu(batching: Batching, dtype: str, world: int | None, checkpointing: bool | None, lora: bool) -> Setup:
    """The setup that these flags give on a GPU, wherever the dry run itself is."""
    world = world or ranks.WORLD
    if batching.batch_size % world:
        raise UserError(f"--batch-size {batching.batch_size} is global, and --ranks {world} does not divide it")
    dtype = "bfloat16" if dtype == "auto" else dtype
    return Setup(dtype, world, batching.micro_batch, batching.max_tokens, checkpointing is not False, lora)


@dataclass(frozen=True)
class Trainer:
    """What the estimate needs of a script."""

    spec: ModelSpec
    make_trainable: Callable[[Vlm, bool], object]  # is given the model, and whether to train adapters
    loss: Callable[[Vlm, Batch], Tensor]


# --- One trace ---


def without_weights(spec: ModelSpec, dtype: str) -> Vlm:
    """The adapters of earlier runs are left out: they are small, and frozen."""
    config = read_config(spec.weights)
    stock = spec.weights.load(transformers.AutoModelForImageTextToText, META, getattr(torch, dtype), config=config)
    linear_attention.choose_path(stock, META)
    window_attention.batch_windows(stock)
    model = Vlm(spec, stock, TensorCache(memory_bytes=0))
    if spec.fusion:
        model.restore_fusion().requires_grad_(False)
    return model


def _count_weights(tracer: Tracer, model: Vlm) -> None:
    encoders = [model.geometry.model] if model.geometry else []
    for module in [model, *encoders]:
        for tensor in [*module.parameters(), *module.buffers()]:
            tracer.count(tensor)


@dataclass(frozen=True)
class Traced:
    peak: int  # bytes, without ZeRO-2's own state
    weights: int  # bytes
    trained: list[int]  # the size of each parameter that trains

    def with_zero2(self, world: int) -> int:
        """DeepSpeed cannot be traced, so what it holds is worked out. All of it is float32."""
        shard = 4 * sum(self.trained) // world
        always = 4 * shard + 2 * 4 * min(sum(self.trained), BUCKET)  # masters, two moments, gradients; two buckets
        # Once the activations are gone, the embedding's gradient is sent whole, and the step copies the gradients.
        afterwards = self.weights + shard + 2 * 4 * max(self.trained)
        return always + max(self.peak, afterwards)


def trace(trainer: Trainer, setup: Setup, samples: Sequence[Sample], accumulates: bool) -> Traced:
    """A forward and a backward pass over one micro-batch, beside the optimiser's state."""
    model = without_weights(trainer.spec, setup.dtype)
    trainer.make_trainable(model, setup.lora)
    model.audits = True
    parameters = model.start_training(setup.activation_checkpointing)
    held = []
    with tracing() as tracer:
        _count_weights(tracer, model)
        weights = tracer.now
        if setup.ranks > 1:  # ZeRO-2 takes each gradient away as it arrives
            for parameter in parameters:
                parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
            trainer.loss(model, model.collate(samples)).backward()
        else:
            optimizer = Optimizer(parameters, weight_decay=0)
            for master in optimizer.masters:
                held += [torch.empty_like(master), torch.empty_like(master)]  # Adam's moments
                if accumulates:  # what the step's earlier micro-batches have left
                    master.grad = torch.empty_like(master)
            optimizer.backward(trainer.loss(model, model.collate(samples)), last=True)
    return Traced(tracer.peak, weights, [parameter.numel() for parameter in parameters])


# --- The estimate, and the flags that lower it ---


@dataclass(frozen=True)
class Length:
    """Of a row that would train."""

    row: Loadable
    tokens: int
    answer_tokens: int


class Estimator:
    def __init__(
        self, trainer: Trainer, lengths: Sequence[Length], load: Callable[[Any], Sample], batching: Batching
    ) -> None:
        self.trainer = trainer
        self.lengths = lengths
        self.load = load
        self.batching = batching
        self.traces: dict[tuple, Traced] = {}

    def _sequence(self, setup: Setup, measure: Callable[[Length], int]) -> tuple[Sample, int]:
        """The usable row that is longest by this measure, or its pack, and how many like it a micro-batch holds."""
        batch_size = self.batching.batch_size
        for length in sorted(self.lengths, key=measure, reverse=True):
            if length.tokens > setup.max_tokens:
                continue
            row = length.row
            rows = [row]
            if self.batching.pack:
                rows += [other.row for other in self.lengths if other.row.clip == row.clip and other is not length]
            try:
                samples = [
                    self.load(member) for member in rows[: min(self.batching.pack_size or batch_size, batch_size)]
                ]
            except LeftOut:
                continue
            except UserError as error:
                warn(f"{row.id} is left out of the estimate, and training would skip it: {error}")
                continue
            room = replace(self.batching, micro_batch=setup.micro_batch).room(row.length)
            return pack(samples, setup.max_tokens)[0], min(room, batch_size // setup.ranks)
        raise UserError(f"no row can be read and has at most --max-tokens {setup.max_tokens}")

    def tensor_bytes(self, setup: Setup) -> tuple[int, int]:
        """The peak of the tensors on one GPU, and the tokens of the longest sequence."""
        longest, long_ones = self._sequence(setup, lambda length: length.tokens)
        wordiest, wordy_ones = self._sequence(setup, lambda length: length.answer_tokens)
        vocabulary = self.trainer.spec.backbone.config.text_config.vocab_size
        more_logits = int(wordy_ones * wordiest.answer.sum() - long_ones * longest.answer.sum()) * vocabulary * 4
        per_rank = self.batching.batch_size // setup.ranks
        candidates = [(longest, long_ones), (wordiest, wordy_ones)]

        peak = 0
        for sample, size in candidates if more_logits > GB / 10 else candidates[:1]:
            accumulates = setup.ranks == 1 and per_rank > size * sample.questions
            key = (replace(setup, ranks=min(setup.ranks, 2)), size, len(sample.ids), accumulates)
            if key not in self.traces:
                self.traces[key] = trace(self.trainer, setup, [sample] * size, accumulates)
            traced = self.traces[key]
            peak = max(peak, traced.with_zero2(setup.ranks) if setup.ranks > 1 else traced.peak)
        return peak, len(longest.ids)

    def gigabytes(self, setup: Setup) -> float:
        return (self.tensor_bytes(setup)[0] + MEMORY_BYTES + RUNTIME) / GB

    def _savings(self, setup: Setup) -> Iterator[Setup]:
        """Ever smaller setups, each with one more change. Those that leave the result as it is come first."""
        if not setup.activation_checkpointing:
            setup = replace(setup, activation_checkpointing=True)
            yield setup
        if (setup.micro_batch or self.batching.room(1)) > 1:
            setup = replace(setup, micro_batch=1)
            yield setup
        if setup.dtype != "bfloat16":
            setup = replace(setup, dtype="bfloat16")
            yield setup
        if not setup.lora:
            for world in range(setup.ranks + 1, min(self.batching.batch_size, MOST_RANKS) + 1):
                if self.batching.batch_size % world == 0:
                    yield replace(setup, ranks=world)
            setup = replace(setup, lora=True)
            yield setup
        shortest = min(length.tokens for length in self.lengths)
        limit = self.tensor_bytes(setup)[1] // 2
        while limit >= max(shortest, 1024):
            yield replace(setup, max_tokens=limit)
            limit //= 2

    def alternatives(self, setup: Setup) -> Iterator[tuple[int, Setup | None]]:
        """For each card that is too small, the first setup that fits it with these GPUs, and one with more of them."""
        for card in CARDS:
            if self.gigabytes(setup) <= card:
                continue
            more_ranks = None
            fitting = None
            for smaller in self._savings(setup):
                if self.gigabytes(smaller) > card:
                    continue
                if smaller.ranks == setup.ranks:
                    fitting = smaller
                    break
                more_ranks = more_ranks or smaller
            if more_ranks:
                yield card, more_ranks
            if fitting or not more_ranks:
                yield card, fitting


def _as_flags(given: Setup, other: Setup) -> str:
    flags = []
    for name, value in vars(other).items():
        if value == getattr(given, name):
            continue
        if name == "ranks":
            flags.append(f"{value} GPUs")
        else:
            flag = "--" + name.replace("_", "-")
            flags.append(flag if value is True else f"{flag} {value}")
    return ", ".join(flags)


def report(estimator: Estimator, setup: Setup) -> Json:
    """Print the estimate, and return it for the dry run's report."""
    with tqdm(desc="tracing a step", unit="setup", leave=False) as progress:
        tensors, tokens = estimator.tensor_bytes(setup)
        progress.update()
        alternatives = []
        for card, other in estimator.alternatives(setup):
            entry: Json = {"card_gb": card, "flags": None, "peak_gb": None}
            if other:
                entry |= {"flags": _as_flags(setup, other), "peak_gb": round(estimator.gigabytes(other), 1)}
            alternatives.append(entry)
            progress.update()

    peak = estimator.gigabytes(setup)
    gpus = "one GPU" if setup.ranks == 1 else f"each of {setup.ranks} GPUs"
    print(
        f"\nEstimated peak memory: {peak:.1f} GB on {gpus}, in {setup.dtype}, at the longest sample's {tokens} tokens."
    )
    for entry in alternatives:
        if entry["flags"]:
            print(f"  To fit {entry['card_gb']} GB: {entry['flags']} (about {entry['peak_gb']} GB)")
        else:
            print(f"  To fit {entry['card_gb']} GB: no flag here is enough; try fewer --frames, or a smaller --model")
    return {
        "is_estimate": True,
        "peak_gb": round(peak, 2),
        "tensors_gb": tensors / GB,
        "tokens": tokens,
        "setup": vars(setup),
        "alternatives": alternatives,
    }
