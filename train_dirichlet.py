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
from collections.abc import Callable
from functools import partial
from pathlib import Path

from topofuse import cli

# --- Settings: the defaults are Appendix H's ---

NO_RATIO = ("plain", "cogmap")  # the baselines that drop the second term


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__, manifest="run.json")
    cli.add_model_flags(parser, default_resize="the probe's", default_frames="the probe's")
    cli.add_scene_flags(parser)

    add = parser.add_argument_group("method").add_argument
    add("--probe", type=Path, help="folder from `probe.py layers` on this model or its base; optional with --no-basis")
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
    parser.no_effect("--lambda-dir", "with a --baseline that has no ratio", lambda args: args.baseline in NO_RATIO)
    parser.no_effect(
        "--baseline", "with --lambda-dir 0", lambda args: args.baseline not in NO_RATIO and not args.lambda_dir
    )
    parser.no_effect("--threshold", "without --pool mask", lambda args: args.pool != "mask")
    parser.no_effect("--no-basis", "with --pool tokens, which has no basis", lambda args: args.pool == "tokens")

    args = parser.parse_args(argv)
    if not args.probe and not args.no_basis and args.pool != "tokens":  # tokens have no identity
        parser.error("give --probe, or train without the identity basis with --no-basis")
    if args.baseline in NO_RATIO:
        args.lambda_dir = 0.0
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)  # answers --help, or a wrong flag, ahead of the slow imports

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from topofuse import UserError
from topofuse.common import files
from topofuse.common.errors import warn
from topofuse.common.json_files import Json
from topofuse.data.cameras import project
from topofuse.data.conversations import TrainingRow
from topofuse.data.scenes import Clip
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.model import Batch, ModelSpec, Preprocessing, Sample, Vlm, find_model
from topofuse.topology import activations
from topofuse.topology.pooling import PooledObjects, pooled_objects, ratio_count
from topofuse.training import LossTerms, Run, Scenes, Step

Bases = dict[int, Tensor | None]  # the identity basis (D, k) of each loss layer, where there is one

# --- The method ---


def make_trainable(args: argparse.Namespace, model: Vlm) -> None:
    """Only the new adapters train. The mergers of a fused model keep running, frozen."""
    model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)


def load_sample(args: argparse.Namespace, data: Scenes, row: TrainingRow) -> Sample:
    """Runs in a loader worker. Set `sample.per_token[name]` here, (T, k) with NaN where a token has no target."""
    sample = data.load(row)
    clip = row.question.clip
    objects = sample.objects
    assert objects is not None
    if args.baseline == "2d":
        projected = torch.tensor(project(objects.coords.numpy(), *clip.first_camera())).float()  # x, y, depth
        objects.valid &= projected[:, 2] > 0
        objects.coords = projected.nan_to_num(0, 0, 0) * torch.tensor([1, 1, 0])
    if args.baseline == "shuffled":
        objects.coords = shuffled_places(args, clip, pooled_objects(data.backbone, clip, data.pooling))
    return sample


def loss_terms(args: argparse.Namespace, bases: Bases, model: Vlm, batch: Batch, step: Step) -> dict[str, Tensor]:
    """Training descends "loss", and logs every entry. --dry-run traces this same function.

    A term is a sum over the micro-batch divided by a count for the global batch, so that the gradient does not depend
    on how that batch is split.
    """
    logits, states = model(batch, args.loss_layers)  # (M, V), and (B, T, D) of each layer
    terms = {"cross_entropy": F.cross_entropy(logits, batch.targets, reduction="sum") / step.answer_tokens}

    # Eq. 17 for each sample, as a mean over the loss layers.
    objects = batch.objects  # weights (B, n, T), coords (B, n, 3), valid (B, n)
    tau = None if args.baseline == "2d" else args.tau  # a length in the scene is none in pixels
    by_layer = []
    for layer, basis in bases.items():
        basis = None if basis is None else basis.to(model.device, non_blocking=True)
        by_layer.append(
            pooled_dirichlet_ratio(states[layer], objects.weights, objects.coords, objects.valid, basis=basis, tau=tau)
        )
    ratios = torch.stack(by_layer).mean(0)  # (B,)

    # Only scenes with three valid objects count. A pack stands for several questions, so it counts once for each.
    terms["ratio"] = (ratios * batch.questions).sum() / max(step.total(ratio_count), 1)
    terms["scenes_counted"] = torch.tensor(sum(map(ratio_count, batch.samples)))
    loss = terms["cross_entropy"] + args.lambda_dir * terms["ratio"]
    return terms | {"loss": loss}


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
    cycle = rng.permutation(clip.objects)
    places[cycle] = places[np.roll(cycle, 1)]
    return torch.tensor(places).float()[objects.index]


# --- Training ---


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


def choose_layers(args: argparse.Namespace, spec: ModelSpec, proposed: list[int] | None) -> None:
    """Fill in the layers that train, and the middle five of them for the loss."""
    if args.lora_layers is None:
        centre = spec.backbone.paper_layer
        args.lora_layers = list(range(centre - 4, centre + 5)) if centre else proposed
    if args.lora_layers is None:
        raise UserError("give --lora-layers, or a --probe that proposes them")
    if args.loss_layers is None:
        first = max(len(args.lora_layers) - 5, 0) // 2
        args.loss_layers = args.lora_layers[first : first + 5]

    spec.backbone.check_layers("--lora-layers", args.lora_layers)
    spec.backbone.check_layers("--loss-layers", args.loss_layers, lowest_trained=min(args.lora_layers))


def follow_probe(args: argparse.Namespace) -> ModelSpec:
    """Fill in the flags that default to the probe's, and refuse those that do not fit it or the model."""
    report = activations.read_report(args.probe) if args.probe else {}
    probed = report.get("extraction", {})
    default = Preprocessing(probed.get("resize"), probed.get("clips_as"))
    spec = find_model(args, default, backbone_only=args.dry_run and not report)
    spec.writes_map |= args.baseline == "cogmap"
    if report:
        check_probe(args, report, spec)

    args.pool = args.pool or probed.get("pool", "mask")
    args.frames = args.frames or probed.get("frames")
    args.tau = args.tau or report.get("flags", {}).get("tau")
    if args.threshold is None:
        args.threshold = probed.get("threshold", 0.3)
    choose_layers(args, spec, report.get("lora_layers"))
    return spec


def read_bases(args: argparse.Namespace) -> Bases:
    if args.no_basis or not args.probe:
        return dict.fromkeys(args.loss_layers)
    stored = activations.read_bases(args.probe)
    return {layer: stored[layer] if stored[layer].numel() else None for layer in args.loss_layers}


def check_something_trains(args: argparse.Namespace, data: Scenes) -> None:
    """Where scenes have fewer than three valid objects the ratio is zero, and the run would be plain LoRA."""
    if not args.lambda_dir:
        if not any(question.text for question in data.questions):
            raise UserError(f"--data {args.data} has no questions, so without the ratio there is nothing to train on")
        return
    tried = 0
    counted = 0
    for row in {row.clip: row for row in data.rows}.values():
        if tried >= 16 and (counted or tried >= 200):  # in real rooms, many a clip in a row may have too few
            break
        try:
            counted += ratio_count(load_sample(args, data, row))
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


def set_up(args: argparse.Namespace) -> tuple[Run, Callable[[Vlm], None], LossTerms]:
    """Whatever does not fit is refused here, before any weights load."""
    spec = follow_probe(args)
    data = Scenes(args, spec)
    check_something_trains(args, data)
    bases = read_bases(args)
    inputs = {"probe": files.digest(args.probe / "basis.safetensors") if args.probe else "none"}
    run = Run(args, spec, data, partial(load_sample, args, data), inputs=inputs, bases=bases)
    return run, partial(make_trainable, args), partial(loss_terms, args, bases)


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
