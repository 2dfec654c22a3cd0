"""Give a VLM a geometry encoder's view of the scene, layer by layer: SpatialStack.

A frozen geometry encoder, VGGT, sees the same pixels as the vision tower. Its features from three depths each go
through a merger, and are added to the visual tokens after decoder layers 0, 1 and 2. The mergers and the decoder train
on answer cross-entropy. The mergers start at zero, so step 0 is the base model.

To try another operator, copy this file and change `LayeredFusion`. Every script opens the result with --code YOUR_FILE.

Further terms teach geometry in training alone, so that they can leave a stock model:

    --distill W      W * (1 - the correlation of the visual tokens' cosines with the encoder's); no mergers are added
    --read-out W     W * the squared error of a linear head that reads an object's place, or the depth of a cell or a
                     mark, where a question names it
    --read-depth W   the same for a head that reads the depth at every visual token

Reads conversation files and folders of scenes. Writes metrics.jsonl, curves.png, checkpoints/ and final/. The same
command again resumes.

    torchrun --nproc-per-node 8 train_fusion.py --data spar_234k.json,root=data/media,share=0.6 --out out/run
    python train_fusion.py --model HuggingFaceTB/SmolVLM-256M-Instruct --geometry facebook/dinov2-small \\
        --data data/small --out out/run --lora

Axes: B samples, T tokens, N visual tokens, M answer tokens, D the decoder's width, C the encoder's, V the vocabulary.
"""

import argparse
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from topofuse import cli

# --- Settings: the defaults are Table B's ---

LORA_LR = 2e-4  # at the whole decoder's rate, adapters barely move


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__, manifest="run.json")
    cli.add_model_flags(
        parser, default_resize="fit:518 for Qwen, else native", default_frames="8 of a video, all of a scene"
    )
    cli.add_conversation_flags(parser)

    add = parser.add_argument_group("method").add_argument
    add(
        "--geometry",
        type=cli.folder_or_id,
        help="VGGT, DINOv2 or Depth Anything by hub id or folder; `depth`, a scene folder's own; or `none` (default: a "
        "fused model's, else VGGT)",
    )
    add(
        "--pairs",
        type=cli.layer_pair,
        nargs="+",
        metavar="G:D",
        help="add geometry layer G after decoder layer D, or with -1 before layer 0 (default for VGGT: 11:0 17:1 23:2)",
    )
    add("--merger-width", type=cli.number(int, 1, 65536), default=4096, help="of each merger's hidden layer")
    add("--merger-norm", choices=["rms", "layer"], default="rms", help="the paper's norm, or the released code's")
    add("--distill", type=cli.number(float, 0), metavar="W", help="let the encoder teach; 0.5 lost points in our study")
    add("--distill-layer", type=cli.COUNT, help="the decoder layer that learns from it (default: at 70%% of the depth)")
    add(
        "--read-out",
        type=cli.number(float, 0),
        metavar="W",
        help="weight of reading places at names in a question; try 1",
    )
    add("--read-out-layers", type=cli.layers, help="e.g. 17,19,21 (default: three, at about two thirds of the depth)")
    add("--read-depth", type=cli.number(float, 0), metavar="W", help="weight of reading depth at visual tokens; try 1")
    add("--read-depth-layers", type=cli.layers, help="e.g. 7,14 (default: at a quarter and at half of the depth)")
    add("--lora", action="store_true", help=f"train adapters, not the whole decoder; --lr is then {LORA_LR}")
    add("--lora-layers", type=cli.layers, help="with --lora, e.g. 13-21 (default: all)")
    cli.add_lora_flags(add)

    cli.add_training_flags(
        parser, steps=None, batch_size=64, lr=1e-5, schedule="cosine", warmup=0.03, weight_decay=0.01, save_every=1000
    )
    parser.no_effect("--merger-width --merger-norm", "with --geometry none", lambda args: args.geometry == "none")
    parser.no_effect("--pairs --merger-width --merger-norm", "with --distill", lambda args: args.distill is not None)
    parser.no_effect("--geometry-control --distill-layer", "with --distill 0", lambda args: args.distill == 0)

    args = parser.parse_args(argv)
    if args.lora and not cli.given(args, "--lr"):
        args.lr = LORA_LR

    # Without its switch, each of these would train something else than was meant.
    for flags, switch, is_on in (
        ("--lora-layers --lora-rank --lora-alpha --lora-dropout", "--lora", args.lora),
        ("--distill-layer", "--distill", args.distill is not None),
        ("--read-out-layers", "--read-out", args.read_out is not None),
        ("--read-depth-layers", "--read-depth", args.read_depth is not None),
    ):
        if cli.typed(args, flags) and not is_on and not cli.resumes(args):
            parser.error(f"{cli.typed(args, flags)[0]} needs {switch}")
    if args.clips_as == "video":
        parser.error("--clips-as video: fusion, and the baseline that matches it, take frames as a list of images")
    if args.geometry == "none" and (args.pairs or args.distill is not None or args.geometry_control == "other"):
        parser.error("--pairs, --distill and --geometry-control need an encoder, and --geometry is none")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)  # answers --help, or a wrong flag, ahead of the slow imports

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from topofuse import UserError
from topofuse.backbones.base import Backbone, Layout
from topofuse.data import cells, marks, points
from topofuse.data.cameras import floor_axes
from topofuse.data.conversations import TrainingRow, mentions
from topofuse.data.scenes import Clip, Question
from topofuse.fusion import Fusion, Patches
from topofuse.geometry import VGGT, Encoder, find_encoder, three_depths
from topofuse.kernels.scatter_add import masked_scatter_add
from topofuse.kernels.window_merge import window_merge
from topofuse.model import TRAINING, Batch, ModelSpec, Preprocessing, Sample, Vlm, find_model, tokens_at
from topofuse.training import Conversations, LossTerms, Run, Step

# --- The method ---


class Merger(nn.Module):
    """Turns the 2 x 2 window of geometry patches under each visual token into one vector for the decoder."""

    def __init__(self, geometry_width: int, decoder_width: int, width: int, norm: Literal["rms", "layer"]) -> None:
        super().__init__()
        self.norm_kind = norm
        self.norm = nn.Parameter(torch.ones(geometry_width))
        self.norm_bias = nn.Parameter(torch.zeros(geometry_width)) if norm == "layer" else None
        self.up = nn.Linear(4 * geometry_width, width)
        self.down = nn.Linear(width, decoder_width)

        # With a zero output, step 0 is exactly the base model.
        nn.init.zeros_(self.down.weight)
        nn.init.zeros_(self.down.bias)

    def forward(self, batch: list[Patches]) -> Tensor:
        # Eq. 1-6: drop the special tokens, normalise each patch, and put a window's four patches side by side.
        merge = partial(window_merge, weight=self.norm, bias=self.norm_bias, norm=self.norm_kind)
        windows = torch.cat([merge(sample.tokens, grid=sample.grid, skip=sample.skip) for sample in batch])  # (N, 4C)

        # Eq. 7-8.
        return self.down(F.gelu(self.up(windows)))  # (N, D)


class LayeredFusion(Fusion):
    """One merger for each pair (geometry layer, decoder layer). A checkpoint stores its arguments to build it again."""

    def __init__(self, geometry_width: int, decoder_width: int, pairs: list[tuple[int, int]], **settings: Any) -> None:
        super().__init__(pairs)
        self.mergers = nn.ModuleList(Merger(geometry_width, decoder_width, **settings) for _ in pairs)

    def forward(self, layer: int, hidden: Tensor, visual: Tensor, geometry: dict[int, list[Patches]]) -> Tensor:
        """Gets the output (B, T, D) of each decoder layer in `pairs`, and returns what the next layer is to see.

        `visual` (B, T) marks the visual tokens. Change no others, and do not read the question: the frames run once
        for all their questions. `geometry` has each sample's patches, by geometry layer.
        """
        for index, (geometry_layer, decoder_layer) in enumerate(self.pairs):
            if decoder_layer == layer:
                features = self.mergers[index](geometry[geometry_layer])  # (N, D)
                hidden = masked_scatter_add(hidden, features, visual)  # Eq. 9-10
        return hidden


def make_trainable(args: argparse.Namespace, encoder: Encoder | None, readings: "Readings", model: Vlm) -> None:
    """The decoder, or its adapters, and the mergers train. The vision tower and the geometry encoder do not."""
    if args.lora:
        model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)
    else:
        model.unfreeze_decoder()

    if encoder and args.distill is None:
        settings = {"width": args.merger_width, "norm": args.merger_norm}
        model.add_fusion(encoder, LayeredFusion(encoder.width, model.backbone.width, args.pairs, **settings))
    elif encoder:
        model.add_encoder(encoder, layers=[encoder.depth - 1])
    for name, reading in readings.items():
        heads = ReadOut(reading.layers, model.backbone.width, reading.target_weights)
        model.add_module(name, heads.to(model.device, model.dtype))


def load_sample(data: Conversations, readings: "Readings", row: TrainingRow) -> Sample:
    """Runs in a loader worker. Set `sample.per_token[name]` here, (T, k) with NaN where a token has no target."""
    sample = data.load(row)
    for name, reading in readings.items():
        if isinstance(row.content, Question) and (targets := reading.targets(row.content, sample)) is not None:
            sample.per_token[name] = targets
    return sample


def loss_terms(
    args: argparse.Namespace, readings: "Readings", model: Vlm, batch: Batch, step: Step
) -> dict[str, Tensor]:
    """Training descends "loss", and logs every entry. --dry-run traces this same function.

    A term is a sum over the micro-batch divided by a count for the global batch, so that the gradient does not depend
    on how that batch is split.
    """
    layers = [layer for reading in readings.values() for layer in reading.layers]
    if args.distill is not None:
        layers.append(args.distill_layer)
    logits, states = model(batch, layers)  # (M, V), and (B, T, D) of each layer; `LayeredFusion` runs on the way
    loss = F.cross_entropy(logits, batch.targets, reduction="sum") / step.answer_tokens
    terms = {"cross_entropy": loss} if layers else {}

    if args.distill is not None:
        unlike = distillation_sum(model, batch, states[args.distill_layer], seed=step.number)
        terms["distill"] = unlike / max(step.total(taught_count), 1)
        loss = loss + args.distill * terms["distill"]
    terms |= read_out_terms(readings, model, batch, states, step)
    loss = loss + sum(reading.weight * terms[name] for name, reading in readings.items())
    return terms | {"loss": loss}


# --- --distill: the decoder's visual tokens are to be as alike to each other as the encoder's features are ---

DISTILLED_ROWS = 512  # of a sample's matrix of cosines; where it has more, they are drawn


def taught_count(sample: Sample) -> int:
    """A pack stands for several questions, so its term counts once for each. A correlation needs three tokens."""
    return sample.questions if sample.visual.sum() >= 3 else 0


def disagreement(student: Tensor, teacher: Tensor, seed: int) -> Tensor:
    """1 less the mean over rows of Pearson's correlation between the cosines of (N, D) and those of (N, C)."""
    drawn = torch.randperm(len(student), generator=torch.Generator().manual_seed(seed))[:DISTILLED_ROWS]
    rows = drawn.to(student.device, non_blocking=True)
    others = rows[:, None] != torch.arange(len(student), device=rows.device)  # (rows, N)

    def standardised_cosines(tokens: Tensor) -> Tensor:
        unit = F.normalize(tokens.float(), dim=1)
        cosines = unit[rows] @ unit.T
        mean = (cosines * others).sum(1, keepdim=True) / (len(tokens) - 1)
        # A row whose cosines differ only by rounding, as where all depth is missing, stays near 0.
        return F.normalize((cosines - mean) * others, dim=1, eps=1e-3)

    return 1 - (standardised_cosines(student) * standardised_cosines(teacher)).sum(1).mean()


def distillation_sum(model: Vlm, batch: Batch, state: Tensor, seed: int) -> Tensor:
    """Over a batch's questions, from the output (B, T, D) of one decoder layer."""
    (last_layer,) = model.geometry_of(batch.samples).values()
    total = state.new_zeros((), dtype=torch.float32)
    for row, (sample, patches) in enumerate(zip(batch.samples, last_layer, strict=True)):
        if taught_count(sample):
            visual = sample.visual.nonzero()[:, 0].to(state.device, non_blocking=True)
            grids = patches.tokens[:, patches.skip :].unflatten(1, patches.grid).permute(0, 3, 1, 2)  # (S, C, h, w)
            teacher = F.avg_pool2d(grids.float(), 2).permute(0, 2, 3, 1).flatten(0, 2)  # (N, C), each window's mean
            total = total + sample.questions * disagreement(state[row, visual], teacher, seed)
    return total


# --- --read-out and --read-depth: at some tokens, the decoder's state has to say where a thing is ---


class Reading(NamedTuple):
    """One read-out. Its heads, its targets in `per_token` and its term in the log share a name."""

    weight: float
    layers: list[int]
    target_weights: tuple[float, ...]
    targets: Callable[[Question, Sample], Tensor | None]  # (T, k)


Readings = dict[str, Reading]

# Log depths are divided by their usual spread indoors: of one, about its picture's mean, and between two.
DEPTH_SPREAD = 0.3
DIFFERENCE_SPREAD = 0.55

# An object's targets are in the floor axes of the first camera: the place (right, ahead), the offset from the
# object that the question names first (right, ahead), and the length of that offset.
PLACE_WEIGHTS = (0.5, 0.5, 1.0, 1.0, 1.0)


def named_places(question: Question, shown: Collection[int] | None = None) -> tuple[list[int], np.ndarray]:
    """The last character of each name in a question, and its targets (names, 5) in metres. NaN stands for none.

    An object that is not among the `shown` ones has no target, since the model cannot know where it is.
    """
    named = [
        (end, index) for end, index in mentions(question.text, question.clip.names) if shown is None or index in shown
    ]
    if not named:
        return [], np.empty((0, len(PLACE_WEIGHTS)))
    objects = [index for _, index in named]
    _, pose = question.clip.first_camera()
    places = floor_axes(np.array(question.clip.coords)[objects], pose)
    offsets = places - places[0]
    offsets[np.equal(objects, objects[0])] = np.nan
    return [end for end, _ in named], np.column_stack([places, offsets, np.linalg.norm(offsets, axis=1)])


def place_scale(questions: list[Question]) -> np.ndarray | None:
    """The targets' means and spreads (2, 5). They are standardised, so that one weight serves a desk and a street."""
    about_objects = [question for question in questions if not question.pointers]
    some = [named_places(question)[1] for question in about_objects[:: len(about_objects) // 2000 + 1]]
    if not any(len(metres) for metres in some):
        return None
    values = np.ma.masked_invalid(np.concatenate(some))
    return np.stack([values.mean(0).filled(0), values.std(0).filled(1).clip(min=0.01)])


def at_tokens(sample: Sample, tokens: Tensor | list[int], values: Tensor | np.ndarray) -> Tensor:
    targets = torch.full((len(sample.ids), values.shape[1]), torch.nan)
    targets[tokens] = torch.as_tensor(values).float()
    return targets


def place_targets(data: Conversations, scale: np.ndarray, question: Question, sample: Sample) -> Tensor | None:
    if question.pointers:
        return None
    ends, metres = named_places(question, data.shown(question.clip))
    mean, spread = scale
    return at_tokens(sample, tokens_at(data.backbone, sample.layout, question.text, ends), (metres - mean) / spread)


@lru_cache(maxsize=1)  # the questions of a pack come one after another
def pointed_depths(clip: Clip, kind: str) -> np.ndarray:
    (depth,) = clip.depths(1)
    return cells.log_depths(depth) if kind == cells.KIND else marks.log_depths(depth, clip.marks())


def pointer_targets(data: Conversations, question: Question, sample: Sample) -> Tensor | None:
    """At the name of a cell or a mark, its log depth, and from the second name on the difference from the first."""
    named = question.pointers
    if not named or not question.clip.has_depth:
        return None
    depths = pointed_depths(question.clip, question.kind)[[index for _, index in named]]
    values = np.column_stack([depths / DEPTH_SPREAD, (depths - depths[0]) / DIFFERENCE_SPREAD])
    values[0, 1] = np.nan
    return at_tokens(sample, tokens_at(data.backbone, sample.layout, question.text, [end for end, _ in named]), values)


@lru_cache(maxsize=1)
def token_depths(backbone: Backbone, clip: Clip, frames: int | None, layout: Layout) -> Tensor:
    """The log depth of each visual token's four quarters, less its frame's mean: (N, 4)."""
    depths = points.quarter_depths(backbone, clip, frames, layout).log()  # (S, cells, 4)
    return (depths - depths.nanmean((1, 2), keepdim=True)).flatten(0, 1)


def depth_targets(data: Conversations, question: Question, sample: Sample) -> Tensor | None:
    if not question.clip.has_depth:
        return None
    depths = token_depths(data.backbone, question.clip, data.sampling.frames, sample.layout)
    return at_tokens(sample, sample.visual, depths / DEPTH_SPREAD)


class ReadOut(nn.Module):
    """A linear head on each of a few layers. They start at zero, so that the decoder is not pulled to a random map."""

    def __init__(self, layers: list[int], width: int, target_weights: tuple[float, ...]) -> None:
        super().__init__()
        self.target_weights = target_weights
        self.heads = nn.ModuleDict({str(layer): nn.Linear(width, len(target_weights)) for layer in layers})
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, states: dict[int, Tensor], targets: Tensor) -> Tensor:
        """Each token's weighted sum of squared errors against the targets (B, T, k), as a mean over the layers."""
        weights = torch.tensor(self.target_weights).to(targets.device, non_blocking=True) * targets.isfinite()
        errors = []
        for layer, head in self.heads.items():
            state = states[int(layer)]
            predicted = head(F.layer_norm(state, state.shape[2:])).float()
            errors.append((weights * (predicted - targets.nan_to_num()).square()).sum(2))
        return torch.stack(errors).mean(0)


def target_count(name: str, sample: Sample) -> int:
    known = sample.per_token[name].isfinite().sum(1) if name in sample.per_token else 0
    return int((known * torch.where(sample.visual, sample.questions, 1)).sum())


def read_out_terms(
    readings: Readings, model: Vlm, batch: Batch, states: dict[int, Tensor], step: Step
) -> dict[str, Tensor]:
    """A pack's visual tokens stand for several questions, so they count once for each."""
    repeats = torch.where(batch.visual, batch.questions[:, None], 1)  # (B, T)
    terms = {}
    for name in readings:
        errors = model.get_submodule(name)(states, batch.per_token[name])
        terms[name] = (errors * repeats).sum() / max(step.total(partial(target_count, name), key=(name, "packed")), 1)
    return terms


# --- Training ---


def choose_layers(args: argparse.Namespace, spec: ModelSpec) -> None:
    """Fill in the layers that train, and those that the further terms read."""
    depth = spec.backbone.depth
    trained = args.lora_layers = args.lora_layers or list(range(depth))
    spec.backbone.check_layers("--lora-layers", trained)

    if args.distill is not None:
        if args.distill_layer is None:
            args.distill_layer = max(round(0.7 * depth) - 1, 0)
        spec.backbone.check_layers("--distill-layer", [args.distill_layer], lowest_trained=min(trained))
    if args.read_out is not None:
        if args.read_out_layers is None:
            usual = [round(fraction * depth) - 1 for fraction in (0.6, 0.67, 0.73)]
            args.read_out_layers = np.unique(np.clip(usual, min(trained), max(trained))).tolist()
        spec.backbone.check_layers("--read-out-layers", args.read_out_layers, lowest_trained=min(trained))
    if args.read_depth is not None:
        fuses = spec.fusion or (args.geometry != "none" and args.distill is None)
        pairs = spec.fusion.record["pairs"] if spec.fusion else args.pairs or [(0, 0)]
        lowest = min(trained + [max(layer, 0) for _, layer in pairs if fuses])  # the mergers learn from it too
        usual = [round(fraction * depth) - 1 for fraction in (0.27, 0.5)]
        args.read_depth_layers = args.read_depth_layers or np.unique(np.clip(usual, lowest, max(trained))).tolist()
        spec.backbone.check_layers("--read-depth-layers", args.read_depth_layers, lowest_trained=lowest)


def choose_readings(args: argparse.Namespace, data: Conversations) -> Readings:
    """Those that the flags ask for and the data has targets for. Heads without any would only cost time."""
    questions = [row.content for row in data.rows if isinstance(row.content, Question)]
    readings = {}
    if args.read_out is not None:
        if (scale := place_scale(questions)) is not None:
            targets = partial(place_targets, data, scale)
            readings["read_out"] = Reading(args.read_out, args.read_out_layers, PLACE_WEIGHTS, targets)
        if any(question.pointers and question.clip.has_depth for question in questions):
            readings["read_cells"] = Reading(
                args.read_out, args.read_out_layers, (1, 1), partial(pointer_targets, data)
            )
        if not readings:
            needs = "a folder of scenes whose questions name their objects, or cells or marks"
            raise UserError(f"--read-out needs {needs}; --data has none")
    if args.read_depth is not None:
        if not any(question.clip.has_depth for question in questions):
            raise UserError("--read-depth needs a folder of scenes with depth; --data has none")
        readings["read_depth"] = Reading(
            args.read_depth, args.read_depth_layers, (1,) * 4, partial(depth_targets, data)
        )
    return readings


def choose_encoder(args: argparse.Namespace, spec: ModelSpec) -> Encoder | None:
    """Also fills in --pairs: the encoder at 50, 75 and 100% of its depth, into the first three decoder layers."""
    if spec.fusion:
        if args.distill is not None:
            raise UserError(f"--distill makes a model that needs no encoder, and --model {args.model} is fused")
        keep_fusion(args, spec)
        return spec.geometry
    if args.geometry == "none":
        return None

    fuses = args.distill is None
    decoder_layers = [layer for _, layer in args.pairs] if args.pairs else [0, 1, 2]
    if fuses:
        spec.backbone.check_layers("--pairs", decoder_layers)  # ahead of the encoder's download
    encoder = find_encoder(args.geometry or VGGT, args.code, sizes_only=args.dry_run)
    if fuses:
        args.pairs = args.pairs or list(zip(three_depths(encoder.depth), decoder_layers, strict=True))
        encoder.check_layers("--pairs", [layer for layer, _ in args.pairs])
    return encoder


def keep_fusion(args: argparse.Namespace, spec: ModelSpec) -> None:
    """A model that is fused already goes on training its own mergers, so the flags must not ask for others."""
    assert spec.fusion and spec.geometry
    record = spec.fusion.record
    own = {"pairs": [tuple(pair) for pair in record["pairs"]]}
    own |= {f"merger_{name}": record["settings"][name] for name in ("width", "norm") if name in record["settings"]}
    differs = any(cli.typed(args, name) and getattr(args, name) != value for name, value in own.items())
    if args.geometry and not args.dry_run:  # comparing the weights may need their download
        digest = None if args.geometry == "none" else find_encoder(args.geometry, args.code).weights.digest
        differs |= digest != spec.geometry.weights.digest
    if differs:
        flags = "--geometry, --pairs, --merger-width and --merger-norm"
        raise UserError(f"--model {args.model} is fused already; leave out {flags}")
    vars(args).update(own)


def set_up(args: argparse.Namespace) -> tuple[Run, Callable[[Vlm], None], LossTerms]:
    """Whatever does not fit is refused here, before any weights load."""
    args.clips_as = "images"
    spec = find_model(args, default=Preprocessing(TRAINING), backbone_only=args.dry_run)
    choose_layers(args, spec)
    encoder = choose_encoder(args, spec)
    data = Conversations(args, spec, encoder)
    readings = choose_readings(args, data)
    run = Run(args, spec, data, partial(load_sample, data, readings), encoder)
    return run, partial(make_trainable, args, encoder, readings), partial(loss_terms, args, readings)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    run, trainable, terms_of = set_up(args)
    if args.dry_run:
        run.rehearse(trainable, terms_of)
        return

    with run:  # joins the ranks and claims --out; at the end it writes final/, and merged/ with --merge
        model, optimizer = run.start(trainable)
        for step in run.steps():  # from the newest checkpoint, if there is one
            for batch in step:  # this rank's micro-batches; what frozen weights compute comes from the cache
                terms = terms_of(model, batch, step)
                optimizer.backward(terms["loss"], last=batch.is_last)
                run.log.add(**terms)

            grad_norm = optimizer.step(step.lr)
            run.end_step(step, grad_norm)  # logs, and validates and saves when those are due


if __name__ == "__main__":
    cli.run(main)
