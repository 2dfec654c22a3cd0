"""Give a VLM a geometry encoder's view of the scene, layer by layer: SpatialStack.

A frozen geometry encoder, VGGT, sees the same pixels as the vision tower. Its features from three depths each go
through a merger (topofuse/fusion.py) and are added to the visual tokens after decoder layers 0, 1 and 2. The mergers
and the decoder train on answer cross-entropy. The mergers start at zero, so step 0 is the base model.

With --distill W the encoder only teaches, and the result is a stock model. No mergers are added, and

    loss = answer cross-entropy + W * (1 - the correlation of the visual tokens' cosines with the encoder's)

With --read-out W, wherever a question about a scene names an object, a linear head has to read that object's place
from the decoder (topofuse/topology/read_out.py). It works with any --geometry, and with `none` it leaves a stock model:

    loss = answer cross-entropy + W * the mean squared error of the places, offsets and distances

Reads annotation files in the conversation format, and folders of scenes. Writes metrics.jsonl, curves.png,
checkpoints/ and final/, which every script here opens; with --eval-data also validation.jsonl. The same command again
resumes.

    torchrun --nproc-per-node 8 train_fusion.py --data spar_234k.json,root=data/media,share=0.6 --out out/run
    python train_fusion.py --model HuggingFaceTB/SmolVLM-256M-Instruct --geometry facebook/dinov2-small \\
        --data data/small --out out/run --lora --lr 2e-4 --batch-size 4 --steps 20

Axes: B samples, T tokens, D the decoder's width, M answer tokens, V the vocabulary.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from topofuse import cli

# --- Settings: the defaults are Table B's ---

FREE_FLAGS = ["merge", "report_to", "eval_data", "eval_every", "eval_rows"]  # a run may resume with other values


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    cli.add_model_flags(
        parser,
        default_resize="crop:518 for Qwen and native for the others",
        default_frames="8 of a video, all of a scene",
    )
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        type=cli.data_source,
        nargs="+",
        required=True,
        metavar="SOURCE",
        help="PATH[,root=FOLDER][,share=0.6]: a .json or .jsonl file of conversations, or a folder of scenes",
    )
    add("--out", type=Path, required=True, help="folder to write")
    add("--frame-interval", type=cli.number(float, 1e-3), default=2.0, help="seconds of video for each frame")
    add("--min-frames", type=cli.number(int, 1, 1024), default=4, help="per video; the most is --frames, by default 8")
    add(
        "--eval-data",
        type=cli.data_source,
        nargs="+",
        metavar="SOURCE",
        help="held-out conversations to measure the loss and accuracy on; of a folder of scenes, its val.jsonl",
    )
    add("--eval-every", type=cli.COUNT, default=100, help="steps between measurements on --eval-data; 0 for none")
    add("--eval-rows", type=cli.POSITIVE, default=500, help="most rows to measure on, evenly spaced")
    cli.add_output_flags(add)
    cli.add_dry_run_flags(add)

    add = parser.add_argument_group("method").add_argument
    add(
        "--geometry",
        help="VGGT, DINOv2 or Depth Anything by hub id or folder; `depth`, a scene folder's own; or `none` (default: a "
        "fused model's, else VGGT)",
    )
    add("--geometry-control", choices=["other"], help="control: the encoder sees another scene")
    add("--distill", type=cli.number(float, 0), metavar="W", help="let the encoder teach, with this weight; try 0.5")
    add("--distill-layer", type=cli.COUNT, help="the decoder layer that learns from it (default: at 70%% of the depth)")
    add("--read-out", type=cli.number(float, 0), metavar="W", help="weight of reading places at objects' names; try 1")
    add("--read-out-layers", type=cli.layers, help="e.g. 17,19,21 (default: three, at about two thirds of the depth)")
    add(
        "--pairs",
        type=cli.layer_pair,
        nargs="+",
        metavar="G:D",
        help="add geometry layer G after decoder layer D, or with -1 before layer 0 (default for VGGT: 11:0 17:1 23:2)",
    )
    add("--merger-width", type=cli.number(int, 1, 65536), help="of each merger's hidden layer (default: 4096)")
    add(
        "--merger-norm",
        choices=["rms", "layer"],
        help="the paper's RMSNorm, or the released code's LayerNorm (default: a fused model's, else rms)",
    )
    add("--lora", action="store_true", help="train adapters instead of the whole decoder")
    add("--lora-layers", type=cli.layers, help="with --lora, e.g. 13-21 (default: all)")
    cli.add_lora_flags(add)

    cli.add_training_flags(
        parser, steps=None, batch_size=64, lr=1e-5, schedule="cosine", warmup=0.03, weight_decay=0.01, save_every=1000
    )
    args = parser.parse_args(argv)
    if args.lora_layers and not args.lora:
        parser.error("--lora-layers needs --lora")
    if args.clips_as == "video":
        parser.error("--clips-as video: fusion, and the baseline that matches it, take frames as a list of images")
    if args.geometry == "none" and args.pairs:
        parser.error("--pairs has no meaning with --geometry none")
    if args.geometry == "none" and (args.distill is not None or args.geometry_control):
        parser.error("--distill and --geometry-control need an encoder, and --geometry is none")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)  # answers --help, or a wrong flag, ahead of the slow ones

import torch
import torch.nn.functional as F

from topofuse.cache import frozen_layers
from topofuse.cache.store import TensorCache
from topofuse.common import outputs, ranks
from topofuse.common.devices import pick_dtype
from topofuse.common.errors import UserError, warn
from topofuse.common.weights import VGGT, Weights
from topofuse.data import conversations, points
from topofuse.data.conversations import FrameSampling, OtherScenes, Row
from topofuse.data.scenes import Question, data_digests
from topofuse.fusion import FusionConfig
from topofuse.geometry import Depth, Encoder, find_encoder, open_encoder, three_depths
from topofuse.model import checkpoint
from topofuse.model.batch import Batch
from topofuse.model.inputs import Sample
from topofuse.model.spec import TRAINING, ModelSpec, Preprocessing
from topofuse.model.vlm import Vlm
from topofuse.topology import distillation, read_out
from topofuse.training import dry_run, loader, memory
from topofuse.training.checkpoints import RUN_MANIFEST, Checkpoints, Saving, check_mergeable, has_finished, merge
from topofuse.training.log import TrainingLog, connect
from topofuse.training.optimizer import Optimizer, Schedule, check_zero2, learning_rate
from topofuse.training.validation import HeldOut, warn_of_overlap

# --- Which geometry goes where ---


@dataclass(frozen=True)
class Plan:
    """How this run uses geometry. The baseline has no encoder, and distillation has no mergers."""

    encoder: Encoder | None = None
    fusion: FusionConfig | None = None

    @property
    def teacher(self) -> Encoder | None:
        return None if self.fusion else self.encoder

    @property
    def needs_depth(self) -> bool:
        return isinstance(self.encoder, Depth)


def chosen_encoder(args: argparse.Namespace) -> Encoder:
    name = args.geometry or VGGT
    is_known = args.dry_run and name == VGGT and not Path(name).is_dir()
    return open_encoder(Weights.unfetched(name)) if is_known else find_encoder(name)


def check_same_fusion(args: argparse.Namespace, encoder: Encoder, config: FusionConfig) -> None:
    """A model that is fused already goes on training its own mergers, so the flags must not ask for others."""
    same = (
        args.pairs in (None, config.pairs)
        and args.merger_width in (None, config.width)
        and args.merger_norm in (None, config.norm)
    )
    if same and args.geometry and not args.dry_run:  # comparing the weights may need their download
        same = args.geometry != "none" and find_encoder(args.geometry).weights.digest == encoder.weights.digest
    if not same:
        flags = "--geometry, --pairs, --merger-width and --merger-norm"
        raise UserError(f"--model {args.model} is fused already; leave out {flags}")


def plan_fusion(args: argparse.Namespace, spec: ModelSpec) -> Plan:
    if spec.geometry and spec.fusion:
        check_same_fusion(args, spec.geometry, spec.fusion)
        return Plan(spec.geometry, spec.fusion)
    if args.geometry == "none":
        return Plan()

    decoder_layers = [layer for _, layer in args.pairs] if args.pairs else [0, 1, 2]
    spec.backbone.check_layers("--pairs", decoder_layers)  # ahead of the encoder's download
    encoder = chosen_encoder(args)
    pairs = args.pairs or list(zip(three_depths(encoder.depth), decoder_layers, strict=True))
    deepest = max(layer for layer, _ in pairs)
    if deepest >= encoder.depth:
        raise UserError(f"--pairs names layer {deepest} of {encoder.weights}, which has 0-{encoder.depth - 1}")
    return Plan(
        encoder, FusionConfig(pairs, width=args.merger_width or FusionConfig.width, norm=args.merger_norm or "rms")
    )


def plan_distillation(args: argparse.Namespace, spec: ModelSpec) -> Plan:
    if spec.fusion:
        raise UserError(f"--distill makes a model that needs no encoder, and --model {args.model} is fused")
    if args.distill_layer is None:
        args.distill_layer = distillation.default_layer(spec.backbone.depth)
    spec.backbone.check_layers("--distill-layer", [args.distill_layer])
    if args.distill_layer < min(args.lora_layers):
        raise UserError(f"--distill-layer {args.distill_layer} is below the first LoRA layer, where nothing trains")
    return Plan(chosen_encoder(args))


def settle_read_out(args: argparse.Namespace, spec: ModelSpec) -> None:
    if args.read_out_layers is None:
        args.read_out_layers = read_out.default_layers(spec.backbone.depth, args.lora_layers)
    spec.backbone.check_layers("--read-out-layers", args.read_out_layers)
    if min(args.read_out_layers) < min(args.lora_layers):
        raise UserError(f"--read-out-layers start at {min(args.read_out_layers)}, below the first LoRA layer")


def input_digests(spec: ModelSpec, rows: list[Row], encoder: Encoder | None) -> dict[str, str]:
    """What tells this run from another that is given the same --out."""
    digests = {"model": spec.digest(), "data": conversations.fingerprint(rows), "geometry": "none"}
    if encoder:
        digests["geometry"] = encoder.weights.digest
        digests["geometry.class"] = type(encoder).__name__
    questions = [row.content for row in rows if isinstance(row.content, Question)]
    if questions:
        digests["data.scenes"] = data_digests(questions)["data.scenes"]
    return digests


# --- Training ---


def warn_of_idle_flags(args: argparse.Namespace, rows: list[Row]) -> None:
    cli.check_training_flags(args)
    if not args.lora:
        cli.no_effect(args, "--lora-rank --lora-alpha --lora-dropout", "without --lora: the whole decoder trains")
    if args.geometry == "none":
        cli.no_effect(args, "--merger-width --merger-norm", "with --geometry none")
    if args.distill is None:
        cli.no_effect(args, "--distill-layer", "without --distill")
    else:
        cli.no_effect(args, "--pairs --merger-width --merger-norm", "with --distill, which adds no mergers")
    if args.distill == 0:
        cli.no_effect(args, "--geometry-control --distill-layer", "on the weights with --distill 0")
    if args.read_out is None:
        cli.no_effect(args, "--read-out-layers", "without --read-out")
    if not args.eval_data:
        cli.no_effect(args, "--eval-every --eval-rows", "without --eval-data")
    elif not args.eval_every:
        cli.no_effect(args, "--eval-data --eval-rows", "with --eval-every 0")

    most = args.frames or conversations.VIDEO_FRAMES
    if not any(row.has_video for row in rows):
        cli.no_effect(args, "--min-frames --frame-interval", "here, since no row has a video")
    elif args.min_frames > most:
        cli.no_effect(args, "--min-frames --frame-interval", f"here: --frames allows only {most} frames of a video")
    elif args.min_frames == most:
        cli.no_effect(args, "--frame-interval", f"here: every video gives {most} frames")
    if any(row.images > most for row in rows) or not any(
        row.has_video or isinstance(row.content, Question) for row in rows
    ):
        cli.no_effect(args, "--frames", "on a list of images, which questions may cite by number; give it as a 'video'")
    for part in [*args.data, *(args.eval_data or [])]:
        if part.path.is_dir() and part.root != part.path.parent and ranks.RANK == 0:
            warn(f"root= has no effect on {part.path}, a folder of scenes")


def read_held_out(args: argparse.Namespace, training: list[Row]) -> HeldOut | None:
    if not (args.eval_data and args.eval_every):
        return None
    rows = conversations.read(args.eval_data, args.seed, held_out=True)
    sampling = cli.fill(FrameSampling, args)
    conversations.check_sources(rows, sampling)
    warn_of_overlap(training, rows)
    others = OtherScenes(rows, sampling, args.seed) if args.geometry_control and args.distill is None else None
    return HeldOut(rows, args.eval_rows, sampling, args.max_tokens, others)


def read_run(args: argparse.Namespace) -> tuple[list[Row], ModelSpec, Plan]:
    """The data, the model and its geometry. What does not fit is refused here, before any weights load."""
    rows = conversations.read(args.data, args.seed)
    if args.steps is None:
        args.steps = math.ceil(len(rows) / args.batch_size)
    asked = Preprocessing(args.resize, clips_as="images")
    spec = checkpoint.find(args.model, asked, default=Preprocessing(TRAINING), backbone_only=args.dry_run)
    loader.check_batching(cli.fill(loader.Batching, args), spec.backbone)
    if not args.dry_run:  # which lists every row's faults
        conversations.check_sources(rows, cli.fill(FrameSampling, args))
    if args.lora_layers is None:
        args.lora_layers = list(range(spec.backbone.depth))
    spec.backbone.check_layers("--lora-layers", args.lora_layers)
    if args.merge:
        check_mergeable(fused=args.geometry != "none" and args.distill is None)
    warn_of_idle_flags(args, rows)
    if args.read_out is not None:
        settle_read_out(args, spec)
    plan = plan_fusion(args, spec) if args.distill is None else plan_distillation(args, spec)
    if plan.needs_depth:
        points.check_any(conversations.media_paths(rows), "the start of --data")
    return rows, spec, plan


def row_loader(args: argparse.Namespace, rows: list[Row], spec: ModelSpec, plan: Plan) -> Callable[[Row], Sample]:
    sampling = cli.fill(FrameSampling, args)
    others = OtherScenes(rows, sampling, args.seed) if args.geometry_control else None
    load = loader.ConversationLoader(spec.backbone, sampling, others, with_depth=plan.needs_depth)
    return load if args.read_out is None else read_out.Targets.of(rows, spec.backbone, load)


def make_trainable(args: argparse.Namespace, plan: Plan, model: Vlm, lora: bool) -> None:
    """The decoder, or its adapters, and the mergers train. The tower, its projector and the geometry encoder do not."""
    if lora:
        model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)
    else:
        model.unfreeze_decoder()
    if plan.teacher:
        model.add_teacher(plan.teacher)
    if plan.encoder and plan.fusion:
        fusion = model.fusion or model.add_fusion(plan.encoder, plan.fusion)
        fusion.requires_grad_(True)
    if args.read_out is not None:
        model.read_out = read_out.ReadOut(args.read_out_layers, model.backbone.width).to(model.device, model.dtype)


def layers_in_loss(args: argparse.Namespace) -> list[int]:
    distilled = [] if args.distill is None else [args.distill_layer]
    read = [] if args.read_out is None else args.read_out_layers
    return sorted({*distilled, *read})


def taught_count(sample: Sample) -> int:
    """A pack stands for several questions, so its distillation term counts once for each. Text alone has none."""
    return sample.questions if sample.visual.sum() >= distillation.FEWEST_TOKENS else 0


def distillation_sum(model: Vlm, batch: Batch, state: torch.Tensor, seed: int) -> torch.Tensor:
    """Over a batch's questions, from the output (B, T, D) of one decoder layer."""
    total = state.new_zeros((), dtype=torch.float32)
    for row, sample in enumerate(batch.samples):
        if taught_count(sample):
            visual = sample.visual.nonzero()[:, 0].to(state.device, non_blocking=True)
            student = state[row, visual]  # (visual tokens, D), across all the frames
            teacher = model.teacher_tokens(sample)  # (visual tokens, the encoder's width)
            total = total + sample.questions * distillation.disagreement(student, teacher, seed)
    return total


def rehearse(args: argparse.Namespace) -> None:
    """--dry-run: check every row, and trace a step on the longest."""

    def loss(model: Vlm, batch: Batch) -> torch.Tensor:
        logits, states = model(batch, layers_in_loss(args))
        total = F.cross_entropy(logits, batch.targets)
        if plan.teacher:
            total = total + distillation_sum(model, batch, states[args.distill_layer], args.seed)
        if args.read_out is not None:
            total = total + read_out.error_sum(model, batch, states)
        return total

    rows, spec, plan = read_run(args)
    read_held_out(args, rows)
    sampling = cli.fill(FrameSampling, args)
    batching = cli.fill(loader.Batching, args)
    setup = memory.on_a_gpu(batching, args.dtype, args.ranks, args.activation_checkpointing, args.lora)
    load = row_loader(args, rows, spec, plan)
    lengths = dry_run.check(spec.backbone, rows, sampling, batching, args.out, cli.record(args), plan.needs_depth)
    trainer = memory.Trainer(spec, partial(make_trainable, args, plan), loss)
    dry_run.add_memory(args.out, memory.Estimator(trainer, lengths, load, batching), setup)


def train(args: argparse.Namespace, device: torch.device) -> None:
    check_zero2()
    rows, spec, plan = read_run(args)
    load = row_loader(args, rows, spec, plan)
    batching = cli.fill(loader.Batching, args)
    held_out = read_held_out(args, rows)
    flags = cli.record(args, free=FREE_FLAGS)
    manifest = outputs.claim_together(args.out, RUN_MANIFEST, flags, input_digests(spec, rows, plan.encoder))
    if has_finished(args.out):
        cli.no_effect(args, "--report-to --eval-data", "on a run that has finished")
        return
    watching = connect(args.report_to, args.out, manifest["flags"])

    if args.no_frozen_cache:
        cache = TensorCache(memory_bytes=0)
    else:
        cache = TensorCache(args.cache_dir, args.cache_size, repeats_only=args.cache_repeats_only)
    model = checkpoint.load(spec, device, args.dtype, cache)
    torch.manual_seed(args.seed)
    make_trainable(args, plan, model, args.lora)
    if plan.encoder:
        use = "distilling" if plan.teacher else "fusing"
        ranks.say(f"{use} {type(plan.encoder).__name__} from {plan.encoder.weights}")
    optimizer = Optimizer(model.start_training(args.activation_checkpointing), args.weight_decay)
    schedule = cli.fill(Schedule, args)
    collate = frozen_layers.collator(model, args.max_tokens)  # takes what frozen weights compute from the cache

    log = TrainingLog(args.out, args.steps, args.max_skipped, cache, watching)
    checkpoints = Checkpoints(cli.fill(Saving, args), manifest["flags"], optimizer, log)
    done = checkpoints.resume(model)
    if held_out and done == 0:
        log.add_validation(0, held_out.measure(model))
    for step in loader.steps(rows, load, batching, done, collate):
        taught = step.total(taught_count) if plan.teacher else 0
        targets = 0 if args.read_out is None else step.total(read_out.target_count)
        for micro in step.micro_batches:
            torch.manual_seed(micro.seed)
            batch = collate(micro.samples)
            # (M, V). Any mergers add their output on the way through the decoder.
            logits, states = model(batch, layers_in_loss(args))

            # The loss is a mean over the answer tokens of the whole global batch.
            loss = F.cross_entropy(logits, batch.targets, reduction="sum") / max(step.answer_tokens, 1)
            if states:  # the loss has further terms, so each is logged by its name
                log.add(cross_entropy=loss)
            if plan.teacher:  # a mean over the global batch's questions that have frames
                distill = distillation_sum(model, batch, states[args.distill_layer], step.number) / max(taught, 1)
                log.add(distill=distill)
                loss = loss + args.distill * distill
            if args.read_out is not None:  # a mean over its places, offsets and distances
                error = read_out.error_sum(model, batch, states) / max(targets, 1)
                log.add(read_out=error)
                loss = loss + args.read_out * error
            optimizer.backward(loss, micro.last)
            log.add(loss=loss)

        lr = learning_rate(step.number, schedule)
        grad_norm = optimizer.step(lr)
        log.end_step(step, lr, grad_norm)
        if held_out and (step.number % args.eval_every == 0 or step.number == args.steps):
            log.add_validation(step.number, held_out.measure(model))
        checkpoints.save_if_due(step.number, model)
    checkpoints.finish(model)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.dry_run:
        if ranks.RANK == 0:
            rehearse(args)
        return
    with ranks.joined(args.device) as device:
        args.dtype = pick_dtype(args.dtype, device)
        train(args, device)
    if args.merge:
        merge(args.out, args.dtype)


if __name__ == "__main__":
    cli.run(main)
