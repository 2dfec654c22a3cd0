"""Give a VLM a geometry encoder's view of the scene, layer by layer: SpatialStack.

A frozen geometry encoder sees the same pixels as the vision tower. Its features from three depths each go through a
merger (topofuse/fusion.py) and are added to the visual tokens after decoder layers 0, 1 and 2. The mergers and the
decoder train on answer cross-entropy. The mergers start at zero, so step 0 is the base model.

Reads folders from render_scenes.py. Writes metrics.jsonl, curves.png, checkpoints/ and final/, which every script
here opens. The same command again resumes.

    torchrun --nproc-per-node 8 train_fusion.py --model MODEL --geometry ENCODER --data data/synspat --out out/run
    python train_fusion.py --model HuggingFaceTB/SmolVLM-256M-Instruct --geometry facebook/dinov2-small \\
        --data data/small --out out/run --lora --lr 2e-4 --batch-size 4 --steps 20

Axes: M answer tokens, V the vocabulary.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from topofuse import cli, loader, ranks, synspat
from topofuse.backbones import Backbone
from topofuse.errors import UserError
from topofuse.fusion import FusionConfig
from topofuse.geometry import GeometryEncoder
from topofuse.hub import Weights
from topofuse.model import Vlm, settle_dtype
from topofuse.optimizer import Optimizer, learning_rate
from topofuse.runs import Run
from topofuse.samples import Sample, about_clip
from topofuse.sources import Source, open_source

# --- Settings: the defaults are Table B's ---


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    cli.add_model_flags(parser)
    add = parser.add_argument_group("files").add_argument
    add("--data", type=Path, nargs="+", required=True, help="folders from render_scenes.py")
    add("--out", type=Path, required=True, help="folder to write")

    add = parser.add_argument_group("method").add_argument
    add("--geometry", required=True, help="hub id or folder of the geometry encoder, or `none` for the baseline")
    add("--merger-width", type=cli.number(int, 1), default=4096, help="of each merger's hidden layer")
    add("--lora", action="store_true", help="train adapters instead of the whole decoder")
    add("--lora-layers", type=cli.layers, help="with --lora, e.g. 13-21 (default: all)")
    cli.add_lora_flags(add)

    cli.add_training_flags(
        parser, steps=None, batch_size=64, lr=1e-5, schedule="cosine", warmup=0.03, weight_decay=0.01, save_every=1000
    )
    args = parser.parse_args(argv)
    if args.lora_layers and not args.lora:
        parser.error("--lora-layers needs --lora")
    return args


# --- Data ---


def load_sample(backbone: Backbone, args: argparse.Namespace, question: synspat.Question) -> Sample:
    return about_clip(backbone, question.clip.frames(args.frames), question.text, question.answer)


def plan_fusion(args: argparse.Namespace, source: Source) -> tuple[GeometryEncoder, FusionConfig] | None:
    if args.geometry == "none":
        return None
    geometry = GeometryEncoder(Weights.find(args.geometry))
    pairs = [(layer, index) for index, layer in enumerate(geometry.default_layers())]
    source.backbone.check_layers("fusion", [layer for _, layer in pairs])
    return geometry, FusionConfig(pairs, width=args.merger_width)


# --- Training ---


def train(args: argparse.Namespace, device: torch.device) -> None:
    micro_batches = loader.micro_batch_count(args)
    rows = [question for folder in args.data for question in synspat.read(folder, "train")]
    args.steps = args.steps or math.ceil(len(rows) / args.batch_size)
    source = open_source(args.model, args.resize)
    if source.fusion:
        raise UserError(f"--model {args.model} is fused already")
    args.lora_layers = args.lora_layers or list(range(source.backbone.depth))
    source.backbone.check_layers("--lora-layers", args.lora_layers)
    plan = plan_fusion(args, source)
    geometry = plan[0].weights.digest if plan else "none"
    run = Run(args, {"model": source.digest(), "data": synspat.fingerprint(rows), "geometry": geometry})
    if run.finished:
        return

    # The decoder (or its adapters) and the mergers train. The tower, its projector and the geometry encoder do not.
    model = Vlm(source, device, args.dtype, args.cache_dir)
    torch.manual_seed(args.seed)
    if args.lora:
        model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)
    else:
        model.unfreeze_decoder()
    if plan:
        model.add_fusion(*plan)
    optimizer = Optimizer(model.start_training(args.activation_checkpointing), args.weight_decay, micro_batches)

    for step in loader.steps(rows, partial(load_sample, model.backbone, args), args, run.resume(optimizer)):
        # The loss is a mean over the answer tokens of the whole global batch.
        terms = []
        for seed, samples in step.micro_batches:
            torch.manual_seed(seed)
            batch = model.collate(samples)  # runs the vision tower and the geometry encoder
            logits, _ = model(batch)  # (M, V); the mergers add their output on the way through the decoder
            loss = F.cross_entropy(logits, batch.targets, reduction="sum") / max(step.answer_tokens, 1)
            optimizer.backward(loss)
            terms.append({"loss": loss.detach()})

        lr = learning_rate(step.number, args)
        run.log(step, terms, lr, grad_norm=optimizer.step(lr))
        if step.number % args.save_every == 0:
            run.checkpoint(step.number, model, optimizer)
    run.finish(model)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with ranks.joined(args.device) as device:
        settle_dtype(args, device)
        train(args, device)


if __name__ == "__main__":
    cli.run(main)
