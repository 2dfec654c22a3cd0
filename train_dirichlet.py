"""Sharpen a VLM's latent map of 3D scenes: Section 5 and Appendix H of the topology paper.

LoRA on a band of middle layers learns to answer questions about scenes, while a second term pulls the
vectors of objects that are close in the scene towards each other:

    loss = answer cross-entropy + lambda * mean over the loss layers of the Dirichlet ratio R (Eq. 17)

--baseline changes one thing: `plain` drops the second term, `2d` measures distances in the first frame's pixels,
`shuffled` gives each object another's place, and `cogmap` drops the term and writes the coordinates as text instead.

With --pool tokens each visual token is an object, placed by depth, so the scans need no labels and no questions.

Reads a folder from import_scans.py or render_scenes.py, and the band and identity basis from probe.py. Writes
metrics.jsonl, validation.jsonl, curves.png, checkpoints/ and final/, which peft and every script here open. The same
command again resumes.

    torchrun --nproc-per-node 4 train_dirichlet.py --model MODEL --data data/synspat --probe out/probe --out out/run
    python train_dirichlet.py --model HuggingFaceTB/SmolVLM-256M-Instruct --data data/small --probe out/probe \\
        --out out/run --steps 20 --warmup 2

Axes: B samples, T tokens, D the decoder's width, n objects, M answer tokens, V the vocabulary.
"""

import argparse
import zlib
from functools import partial
from pathlib import Path

from topofuse import cli

# --- Settings: the defaults are Appendix H's ---


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    cli.add_model_flags(parser, default_resize="the probe's", default_frames="the probe's")
    add = parser.add_argument_group("files").add_argument
    add("--data", type=Path, required=True, help="folder from import_scans.py or render_scenes.py")
    add("--probe", type=Path, help="folder from `probe.py layers` on this model or its base; optional with --no-basis")
    add("--out", type=Path, required=True, help="folder to write")
    cli.add_output_flags(add)
    add("--eval-every", type=cli.COUNT, default=100, help="steps between measurements on val.jsonl; 0 for none")
    add("--eval-scenes", type=cli.POSITIVE, default=50, help="most scenes to measure on")
    cli.add_dry_run_flags(add)

    add = parser.add_argument_group("method").add_argument
    add("--lambda-dir", type=cli.number(float, 0), default=1.0, help="weight of the ratio")
    add("--baseline", choices=["plain", "2d", "cogmap", "shuffled"], help="train a control in place of the method")
    add("--no-basis", action="store_true", help="leave the identity directions in the pooled vectors")
    cli.add_pooling_flags(add, inherited=True)
    add("--loss-layers", type=cli.layers, help="e.g. 17 or 15-19 (default: the middle five of --lora-layers)")
    add("--lora-layers", type=cli.layers, help="e.g. 13-21 (default: the paper's for its models, else the probe's)")
    cli.add_lora_flags(add)

    cli.add_training_flags(
        parser, steps=500, batch_size=4, lr=1e-4, schedule="constant", warmup=50, weight_decay=0.0, save_every=100
    )
    args = parser.parse_args(argv)
    if not args.probe and not args.no_basis and args.pool != "tokens":  # tokens have no identity
        parser.error("give --probe, or train without the identity basis with --no-basis")
    if args.baseline in ("plain", "cogmap"):
        args.lambda_dir = 0.0
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)  # answers --help, or a wrong flag, ahead of the slow ones

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from topofuse.backbones.base import Backbone
from topofuse.cache import frozen_layers
from topofuse.cache.store import TensorCache
from topofuse.common import files, outputs, ranks
from topofuse.common.devices import pick_dtype
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.data import points
from topofuse.data.cameras import floor_axes, project
from topofuse.data.scenes import Clip, Question, by_clip, check_apart, data_digests, read_questions
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.model import checkpoint
from topofuse.model.batch import Batch
from topofuse.model.inputs import Sample
from topofuse.model.spec import ModelSpec, Preprocessing
from topofuse.model.vlm import Vlm
from topofuse.topology import activations
from topofuse.topology.pooling import PooledObjects, Pooling, check_depth, pooled_objects, ratio_count, scene_sample
from topofuse.training import dry_run, loader, memory
from topofuse.training.checkpoints import RUN_MANIFEST, Checkpoints, Saving, check_mergeable, has_finished, merge
from topofuse.training.log import TrainingLog, connect
from topofuse.training.optimizer import Optimizer, Schedule, check_zero2, learning_rate
from topofuse.training.validation import Validation, collapse

# --- The flags that default to the probe's ---


def middle(layers: list[int], count: int) -> list[int]:
    start = max(len(layers) - count, 0) // 2
    return layers[start : start + count]


def check_probe(args: argparse.Namespace, report: Json, spec: ModelSpec) -> None:
    probed = report["extraction"]
    if probed["origin"] != spec.origin:
        raise UserError(f"--probe {args.probe} was made for another model; run `probe.py layers` on {args.model}")
    if probed["tuned"] and report["inputs"]["model"] != spec.digest():
        warn(f"--probe {args.probe} was made for {probed['model']}, which is neither this model nor its stock base")
    if args.pool not in (None, probed["pool"]):
        raise UserError(
            f"--probe {args.probe} was made with --pool {probed['pool']}; its basis does not fit {args.pool}"
        )


def settle_layers(args: argparse.Namespace, backbone: Backbone, proposed: list[int] | None) -> None:
    if args.lora_layers is None:
        centre = backbone.paper_layer
        args.lora_layers = list(range(centre - 4, centre + 5)) if centre else proposed
    if args.lora_layers is None:
        raise UserError("give --lora-layers, or a --probe that proposes them")
    if args.loss_layers is None:
        args.loss_layers = middle(args.lora_layers, count=5)
    backbone.check_layers("--lora-layers", args.lora_layers)
    backbone.check_layers("--loss-layers", args.loss_layers)
    if min(args.loss_layers) < min(args.lora_layers):
        raise UserError(f"--loss-layers start below the first LoRA layer, {args.lora_layers[0]}, where nothing trains")


def warn_of_idle_flags(args: argparse.Namespace) -> None:
    cli.check_training_flags(args)
    if args.baseline in ("plain", "cogmap"):
        cli.no_effect(args, "--lambda-dir", f"with --baseline {args.baseline}, which has no ratio in its loss")
    elif not args.lambda_dir:
        cli.no_effect(args, "--baseline", "with --lambda-dir 0")
    if args.pool != "mask":
        cli.no_effect(args, "--threshold", f"with --pool {args.pool}")
    if args.pool == "tokens":
        cli.no_effect(args, "--no-basis", "with --pool tokens, which has no basis")
    if not args.eval_every:
        cli.no_effect(args, "--eval-scenes", "with --eval-every 0")


def settle_flags(args: argparse.Namespace) -> ModelSpec:
    """Fill in the flags that default to the probe's, and refuse those that do not fit it or the model."""
    report = activations.read_report(args.probe) if args.probe else {}
    probed = report.get("extraction", {})
    asked = Preprocessing(args.resize, args.clips_as)
    default = Preprocessing(probed.get("resize"), probed.get("clips_as"))
    spec = checkpoint.find(args.model, asked, default, backbone_only=args.dry_run and not report)
    if report:
        check_probe(args, report, spec)
    if args.merge:
        check_mergeable(fused=spec.fusion is not None)

    args.pool = args.pool or probed.get("pool", "mask")
    args.frames = args.frames or probed.get("frames")
    if args.threshold is None:
        args.threshold = probed.get("threshold", 0.3)
    settle_layers(args, spec.backbone, report.get("lora_layers"))
    warn_of_idle_flags(args)
    return spec


def read_bases(args: argparse.Namespace, device: torch.device) -> dict[int, Tensor | None]:
    """The identity basis (D, k) of each loss layer, where there is one."""
    bases: dict[int, Tensor | None] = dict.fromkeys(args.loss_layers)
    if args.probe and not args.no_basis:
        stored = activations.read_bases(args.probe)
        for layer in args.loss_layers:
            if stored[layer].numel():
                bases[layer] = stored[layer].to(device)
    return bases


# --- Data, and what each baseline changes in it ---


def cognitive_map(clip: Clip, frames: int | None) -> str:
    """The shown objects as text: right of the first camera, ahead of it, and up."""
    _, pose = clip.first_camera()
    coords = np.array(clip.coords).reshape(-1, 3)
    floor = floor_axes(coords, pose)
    lines = ""
    for index in sorted(clip.shown(clip.masks(frames)), key=lambda index: clip.names[index]):
        right, ahead = floor[index]
        lines += f"{clip.names[index]}: ({right:z.1f}, {ahead:z.1f}, {coords[index, 2]:.1f})\n"
    return lines


def shuffled_places(args: argparse.Namespace, clip: Clip, objects: PooledObjects) -> Tensor:
    """Each row gets another's place, (n, 3): as strong a pull, towards a wrong map. A scene has one such map.

    Places go round among the rows that the clip pools. Where a scene has further clips, which hide other objects, they
    go round among all its objects.
    """
    rng = np.random.default_rng([args.seed, zlib.crc32(clip.scene_id.encode())])
    if args.pool == "tokens" or not clip.names or not clip.has_siblings:
        places = objects.coords(clip)
        cycle = rng.permutation(np.flatnonzero(objects.valid))
        places[cycle] = places[np.roll(cycle, 1)]
        return torch.tensor(places).float()
    places = np.array(clip.coords)
    cycle = rng.permutation(len(places))
    places[cycle] = places[np.roll(cycle, 1)]
    return torch.tensor(places).float()[objects.index]


def warn_of_older_shuffle(args: argparse.Namespace, manifest: Json, rows: list[Question]) -> None:
    is_older = manifest["versions"]["topofuse"].startswith(("0.1.", "0.2."))
    if args.baseline == "shuffled" and is_older and any(row.clip.trajectory for row in rows):
        warn("this run began with a wrong map for each clip, and goes on with one for each scene; better start it anew")


def load_sample(backbone: Backbone, args: argparse.Namespace, question: Question) -> Sample:
    """The frames, the question and its answer, and the weights that pool each object's tokens."""
    clip = question.clip
    answer = question.answer or None  # a clip with no question trains on the ratio alone
    if answer and args.baseline == "cogmap":
        answer = cognitive_map(clip, args.frames) + answer
    pooling = cli.fill(Pooling, args)
    sample = scene_sample(backbone, clip, pooling, question.text, answer)

    objects = sample.objects
    assert objects is not None
    if args.baseline == "2d":
        projected = torch.tensor(project(objects.coords.numpy(), *clip.first_camera())).float()  # x, y, depth
        objects.valid &= projected[:, 2] > 0
        objects.coords = projected.nan_to_num(0, 0, 0) * torch.tensor([1, 1, 0])
    if args.baseline == "shuffled":
        objects.coords = shuffled_places(args, clip, pooled_objects(backbone, clip, pooling))
    return sample


def check_something_trains(backbone: Backbone, args: argparse.Namespace, rows: list[Question]) -> None:
    """Where scenes have fewer than three valid objects the ratio is zero, and the run would be plain LoRA."""
    if not args.lambda_dir:
        if not any(row.text for row in rows):
            raise UserError(f"--data {args.data} has no questions, so without the ratio there is nothing to train on")
        return
    tried = 0
    counted = 0
    for question, *_ in by_clip(rows).values():
        if tried >= 16 and (counted or tried >= 200):  # in real rooms, many a clip in a row may have too few
            break
        try:
            counted += ratio_count(load_sample(backbone, args, question))
        except UserError:
            continue  # the loop reports it by its id
        tried += 1

    enough = (
        "three tokens with depth" if args.pool == "tokens" else f"three objects that cover --threshold {args.threshold}"
    )
    problem = f"{counted} of the first {tried} clips have {enough}"
    if tried and not counted:
        raise UserError(problem if args.pool == "tokens" else f"{problem}; lower it, or use --pool tokens")
    if counted < 0.7 * tried:
        warn(f"only {problem}; the others add nothing to the ratio")


def read_data(args: argparse.Namespace, backbone: Backbone) -> tuple[list[Question], list[Question]]:
    """The rows to train on, and those to measure on."""
    rows = read_questions(args.data, "train")
    held_out = read_questions(args.data, "val", may_be_empty=True) if args.eval_every else []
    if args.eval_every and not held_out:
        warn(f"{args.data / 'val.jsonl'} is empty, so nothing is measured during the run")
    check_apart(args.data, rows + held_out)
    check_depth(list(by_clip(rows)), cli.fill(Pooling, args))
    if backbone.needs_depth:
        points.check_any((row.clip.folder for row in rows), f"--data {args.data}")
    check_something_trains(backbone, args, rows)
    return rows, held_out


# --- Training ---


def make_trainable(args: argparse.Namespace, model: Vlm) -> None:
    """Only the new adapters train. The mergers of a fused model keep running, frozen."""
    model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)


def rehearse(args: argparse.Namespace) -> None:
    """--dry-run: check every clip, and trace a step on the longest."""

    def loss(model: Vlm, batch: Batch) -> Tensor:
        logits, states = model(batch, args.loss_layers)
        total = F.cross_entropy(logits, batch.targets)
        objects = batch.objects
        for state in states.values():
            total = total + pooled_dirichlet_ratio(state, objects.weights, objects.coords, objects.valid).sum()
        return total

    spec = settle_flags(args)
    batching = cli.fill(loader.Batching, args)
    loader.check_batching(batching, spec.backbone)
    setup = memory.on_a_gpu(batching, args.dtype, args.ranks, args.activation_checkpointing, lora=True)
    rows, _ = read_data(args, spec.backbone)
    lengths = dry_run.check_scenes(spec.backbone, rows, args.frames, batching, args.out, cli.record(args))
    trainer = memory.Trainer(spec, lambda model, _: make_trainable(args, model), loss)
    load = partial(load_sample, spec.backbone, args)
    dry_run.add_memory(args.out, memory.Estimator(trainer, lengths, load, batching), setup)


def validate(step: int, model: Vlm, validation: Validation, log: TrainingLog) -> None:
    measured = validation.measure(model)
    log.add_validation(step, measured, warning=collapse(log.first_validation() or measured, measured))


def train(args: argparse.Namespace, spec: ModelSpec, device: torch.device) -> None:
    # Read the data, and refuse what does not fit, before any weights load.
    check_zero2()
    batching = cli.fill(loader.Batching, args)
    loader.check_batching(batching, spec.backbone)
    rows, held_out = read_data(args, spec.backbone)
    probe = files.digest(args.probe / "basis.safetensors") if args.probe else "none"
    inputs = {"model": spec.digest(), **data_digests(rows), "probe": probe}
    manifest = outputs.claim_together(args.out, RUN_MANIFEST, cli.record(args, free=["merge", "report_to"]), inputs)
    if has_finished(args.out):
        cli.no_effect(args, "--report-to", "on a run that has finished")
        return
    warn_of_older_shuffle(args, manifest, rows)
    bases = read_bases(args, device)
    watching = connect(args.report_to, args.out, manifest["flags"])

    if args.no_frozen_cache:
        cache = TensorCache(memory_bytes=0)
    else:
        cache = TensorCache(args.cache_dir, args.cache_size, repeats_only=args.cache_repeats_only)
    model = checkpoint.load(spec, device, args.dtype, cache)
    torch.manual_seed(args.seed)
    make_trainable(args, model)
    optimizer = Optimizer(model.start_training(args.activation_checkpointing), args.weight_decay)
    schedule = cli.fill(Schedule, args)
    collate = frozen_layers.collator(model, args.max_tokens)  # takes what frozen weights compute from the cache
    validation = Validation(rows, held_out, args.eval_scenes, cli.fill(Pooling, args), bases, args.baseline == "cogmap")

    log = TrainingLog(args.out, args.steps, args.max_skipped, cache, watching)
    checkpoints = Checkpoints(cli.fill(Saving, args), manifest["flags"], optimizer, log)
    done = checkpoints.resume(model)
    if held_out and done == 0:
        validate(0, model, validation, log)
    for step in loader.steps(rows, partial(load_sample, model.backbone, args), batching, done, collate):
        answer_tokens = max(step.answer_tokens, 1)  # a step may have no question at all
        scenes_counted = step.total(ratio_count)  # those with three valid objects
        for micro in step.micro_batches:
            torch.manual_seed(micro.seed)
            batch = collate(micro.samples)
            logits, states = model(batch, args.loss_layers)  # (M, V), and (B, T, D) for each loss layer

            # Eq. 17 for each sample, as a mean over the loss layers.
            objects = batch.objects  # weights (B, n, T), coords (B, n, 3), valid (B, n)
            by_layer = [
                pooled_dirichlet_ratio(
                    states[layer], objects.weights, objects.coords, objects.valid, basis=bases[layer]
                )
                for layer in args.loss_layers
            ]
            ratios = torch.stack(by_layer).mean(0)  # (B,)

            # Each term is a mean over the whole global batch: of answer tokens, or of scenes. A pack stands for several
            # questions, so its ratio counts once for each. Whatever is in `terms` is logged and plotted.
            terms = {}
            terms["cross_entropy"] = F.cross_entropy(logits, batch.targets, reduction="sum") / answer_tokens
            terms["ratio"] = (ratios * batch.questions).sum() / max(scenes_counted, 1)
            loss = terms["cross_entropy"] + args.lambda_dir * terms["ratio"]

            optimizer.backward(loss, micro.last)
            log.add(loss=loss, **terms)

        lr = learning_rate(step.number, schedule)
        grad_norm = optimizer.step(lr)
        log.end_step(step, lr, grad_norm, scenes_counted=scenes_counted)
        if held_out and (step.number % args.eval_every == 0 or step.number == args.steps):
            validate(step.number, model, validation, log)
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
        spec = settle_flags(args)
        train(args, spec, device)
    if args.merge:
        merge(args.out, args.dtype)


if __name__ == "__main__":
    cli.run(main)
