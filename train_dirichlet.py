"""Sharpen a VLM's latent map of 3D scenes: Section 5 and Appendix H of the topology paper.

LoRA on a band of middle layers learns to answer questions about rendered scenes, while a second term pulls the
vectors of objects that are close in the scene towards each other:

    loss = answer cross-entropy + lambda * mean over the loss layers of the Dirichlet ratio R (Eq. 17)

--baseline changes one thing: `plain` drops the second term, `2d` measures distances in the first frame's pixels,
`shuffled` gives each object another's place, and `cogmap` drops the term and writes the coordinates as text instead.

Reads a folder from render_scenes.py, and the band and identity basis from probe.py. Writes metrics.jsonl,
validation.jsonl, curves.png, checkpoints/ and final/, which peft and every script here open. The same command again
resumes.

    torchrun --nproc-per-node 4 train_dirichlet.py --model MODEL --data data/synspat --probe out/probe --out out/run
    python train_dirichlet.py --model HuggingFaceTB/SmolVLM-256M-Instruct --data data/small --probe out/probe \\
        --out out/run --steps 20 --warmup 2

Axes: B samples, T tokens, D the decoder's width, n objects, M answer tokens, V the vocabulary.
"""

import argparse
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from topofuse import cli
from topofuse.common.errors import warn

# --- Settings: the defaults are Appendix H's ---


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    cli.add_model_flags(parser, default_resize="the probe's", default_frames="the probe's")
    add = parser.add_argument_group("files").add_argument
    add("--data", type=Path, required=True, help="folder from render_scenes.py")
    add("--probe", type=Path, help="folder from `probe.py layers` on this model or its base; optional with --no-basis")
    add("--out", type=Path, required=True, help="folder to write")
    add("--merge", action="store_true", help="also write OUT/merged/, a stock checkpoint; works on a finished run too")
    add(
        "--eval-every", type=cli.number(int, 0), default=100, help="steps between measurements on val.jsonl; 0 for none"
    )
    add("--eval-scenes", type=cli.number(int, 1), default=50, help="most scenes to measure on")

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
    if not args.probe and not args.no_basis:
        parser.error("give --probe, or train without the identity basis with --no-basis")
    if args.baseline in ("plain", "cogmap"):
        args.lambda_dir = 0.0
    return args


if __name__ == "__main__":
    parse_args()  # answers --help, or a wrong flag, ahead of the slow imports

import numpy as np
import torch
import torch.nn.functional as F

from topofuse.backbones.base import Backbone
from topofuse.common import files, ranks
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data.cameras import floor_axes, project
from topofuse.data.scenes import Clip, Question, by_clip, check_apart, fingerprint_questions, read_questions
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.model import frozen_layers
from topofuse.model.checkpoint import Source, open_source
from topofuse.model.inputs import Sample
from topofuse.model.vlm import Vlm, settle_dtype
from topofuse.runs import activations, loader
from topofuse.runs.optimizer import Optimizer, learning_rate
from topofuse.runs.training import Run
from topofuse.topology import pooling, validation


def settle_flags(args: argparse.Namespace) -> Source:
    """Fill in the flags that default to the probe's, and refuse those that do not fit it or the model."""
    report = activations.read_report(args.probe) if args.probe else {}
    probed: Json = report.get("extraction", {"pool": args.pool or "mask", "threshold": 0.3})
    defaults = (probed["resize"], probed["clips_as"]) if report else None
    source = open_source(args.model, args.resize, args.clips_as, defaults=defaults)
    if report and probed["origin"] != source.origin:
        raise UserError(f"--probe {args.probe} was made for another model; run `probe.py layers` on {args.model}")
    if report and probed["tuned"] and report["inputs"]["model"] != source.digest():
        warn(f"--probe {args.probe} was made for {probed['model']}, which is neither this model nor its stock base")
    if args.pool not in (None, probed["pool"]):
        raise UserError(
            f"--probe {args.probe} was made with --pool {probed['pool']}; its basis does not fit {args.pool}"
        )
    if args.merge and source.fusion:
        raise UserError("--merge: a stock checkpoint has no place for the mergers of a fused model")
    args.pool, args.frames = probed["pool"], args.frames or probed.get("frames")
    args.threshold = probed["threshold"] if args.threshold is None else args.threshold

    centre = source.backbone.paper_layer
    args.lora_layers = args.lora_layers or ([*range(centre - 4, centre + 5)] if centre else report.get("lora_layers"))
    if not args.lora_layers:
        raise UserError("give --lora-layers, or a --probe that proposes them")
    args.loss_layers = args.loss_layers or args.lora_layers[max(len(args.lora_layers) - 5, 0) // 2 :][:5]
    source.backbone.check_layers("--lora-layers", args.lora_layers)
    source.backbone.check_layers("--loss-layers", args.loss_layers)
    if min(args.loss_layers) < min(args.lora_layers):
        raise UserError(f"--loss-layers start below the first LoRA layer, {args.lora_layers[0]}, where nothing trains")
    return source


# --- Data, and what each baseline changes in it ---


def cognitive_map(clip: Clip, frames: int | None) -> str:
    """The shown objects as text: right of the first camera, ahead of it, and up."""
    floor = floor_axes(np.array(clip.coords), clip.first_camera()[1])
    shown = sorted(clip.shown(clip.masks(frames)), key=clip.names.__getitem__)
    return "".join(
        f"{clip.names[i]}: ({floor[i, 0]:z.1f}, {floor[i, 1]:z.1f}, {clip.coords[i][2]:.1f})\n" for i in shown
    )


def load_sample(backbone: Backbone, args: argparse.Namespace, question: Question) -> Sample:
    """The frames, the question and its answer, and the weights that pool each object's tokens."""
    clip = question.clip
    answer = (cognitive_map(clip, args.frames) if args.baseline == "cogmap" else "") + question.answer
    sample = pooling.scene_sample(backbone, clip, args.frames, args.pool, args.threshold, question.text, answer)
    scene = sample.objects
    assert scene is not None
    if args.baseline == "2d":
        seen = torch.tensor(project(np.array(clip.coords), *clip.first_camera())).float()  # x, y, depth
        scene.coords, scene.valid = seen * torch.tensor([1, 1, 0]), scene.valid & (seen[:, 2] > 0)
    if args.baseline == "shuffled":  # the same places and graph, so the same pull, towards a wrong map
        rng = np.random.default_rng([args.seed, zlib.crc32(clip.scene_id.encode())])
        cycle = torch.from_numpy(rng.permutation(np.flatnonzero(scene.valid)))
        scene.coords[cycle] = scene.coords[cycle.roll(1)]
    return sample


def check_pooling(backbone: Backbone, args: argparse.Namespace, rows: list[Question]) -> None:
    """Where scenes have fewer than three valid objects the ratio is zero, and the run would be plain LoRA."""
    counted = []
    for question, *_ in list(by_clip(rows).values())[:16]:
        with suppress(UserError):  # the loop reports it by its id
            counted.append(pooling.counts(load_sample(backbone, args, question)))
    problem = (
        f"{sum(counted)} of the first {len(counted)} clips have three objects that cover --threshold {args.threshold}"
    )
    if args.lambda_dir and counted and not any(counted):
        raise UserError(f"{problem}; lower it")
    if args.lambda_dir and sum(counted) < 0.7 * len(counted):
        warn(f"only {problem}; the others add nothing to the ratio")


# --- Training ---


def train(args: argparse.Namespace, source: Source, device: torch.device) -> None:
    loader.check_flags(args, source.backbone)
    rows, held_out = read_questions(args.data, "train"), read_questions(args.data, "val") if args.eval_every else []
    check_apart(args.data, rows + held_out)
    check_pooling(source.backbone, args, rows)
    probe = files.digest(args.probe / "basis.safetensors") if args.probe else "none"
    run = Run(args, {"model": source.digest(), "data": fingerprint_questions(rows), "probe": probe})
    if run.finished:
        return
    stored = None if args.no_basis else activations.read_bases(args.probe)
    bases = {layer: stored[layer].to(device) if stored else None for layer in args.loss_layers}  # each (D, k)

    # Only the new adapters train. The mergers of a fused model keep running, frozen.
    model = Vlm(source, device, args.dtype, run.store)
    torch.manual_seed(args.seed)
    model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)
    optimizer = Optimizer(model.start_training(args.activation_checkpointing), args.weight_decay)
    collate = frozen_layers.collator(
        model, args
    )  # a batch, with what frozen weights compute for it taken from the cache

    done = run.resume(optimizer)
    if args.eval_every and not done:
        run.log_validation(0, validation.measure(model, rows, held_out, bases, args))
    for step in loader.steps(rows, partial(load_sample, model.backbone, args), args, done):
        # Each term is a mean over the whole global batch: of answer tokens, and of scenes with three valid objects.
        scenes = sum(ranks.gather(sum(pooling.counts(s) for micro in step.micro_batches for s in micro.samples)))
        terms = []
        for micro in step.micro_batches:
            torch.manual_seed(micro.seed)
            batch = collate(micro.samples)
            logits, states = model(batch, args.loss_layers)  # (M, V), and (B, T, D) for each loss layer
            cross_entropy = F.cross_entropy(logits, batch.targets, reduction="sum") / max(step.answer_tokens, 1)

            scene = batch.objects  # weights (B, n, T), coords (B, n, 3), valid (B, n)
            ratios = [
                pooled_dirichlet_ratio(states[layer], scene.weights, scene.coords, scene.valid, basis=bases[layer])
                for layer in args.loss_layers
            ]  # each (B,)
            ratio = (torch.stack(ratios).mean(0) * batch.questions).sum() / max(scenes, 1)  # a pack counts for all

            loss = cross_entropy + args.lambda_dir * ratio
            optimizer.backward(loss, micro.last)
            terms.append({"loss": loss.detach(), "cross_entropy": cross_entropy.detach(), "ratio": ratio.detach()})

        lr = learning_rate(step.number, args)
        run.log(step, terms, lr, grad_norm=optimizer.step(lr), scenes_counted=scenes)
        if args.eval_every and (step.number % args.eval_every == 0 or step.number == args.steps):
            run.log_validation(step.number, validation.measure(model, rows, held_out, bases, args))
        run.checkpoint_if_due(step.number, model, optimizer)
    run.finish(model)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with ranks.joined(args.device) as device:
        settle_dtype(args, device)
        train(args, settle_flags(args), device)
    if args.merge and ranks.RANK == 0 and not (args.out / "merged").exists():
        Vlm(open_source(str(args.out)), torch.device("cpu"), args.dtype).save_merged(args.out / "merged")
        print(f"saved {args.out / 'merged'}")


if __name__ == "__main__":
    cli.run(main)
