"""Give a VLM a geometry encoder's view of the scene, layer by layer: SpatialStack.

A frozen geometry encoder, VGGT, sees the same pixels as the vision tower. Its features from three depths each go
through a merger (topofuse/fusion.py) and are added to the visual tokens after decoder layers 0, 1 and 2. The mergers
and the decoder train on answer cross-entropy. The mergers start at zero, so step 0 is the base model.

Reads annotation files in the conversation format, and folders from render_scenes.py. Writes metrics.jsonl,
curves.png, checkpoints/ and final/, which every script here opens. The same command again resumes.

    torchrun --nproc-per-node 8 train_fusion.py --data spar_234k.json,root=data/media,share=0.6 --out out/run
    python train_fusion.py --model HuggingFaceTB/SmolVLM-256M-Instruct --geometry facebook/dinov2-small \\
        --data data/small --out out/run --lora --lr 2e-4 --batch-size 4 --steps 20

Axes: M answer tokens, V the vocabulary.
"""

import argparse
import math
from pathlib import Path

from topofuse import cli
from topofuse.common.weights import VGGT
from topofuse.data import conversations

# --- Settings: the defaults are Table B's ---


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
        type=conversations.Part.parse,
        nargs="+",
        required=True,
        metavar="SOURCE",
        help="PATH[,root=FOLDER][,share=0.6]: a .json or .jsonl file of conversations, or a folder of scenes",
    )
    add("--out", type=Path, required=True, help="folder to write")
    add("--frame-interval", type=cli.number(float, 1e-3), default=2.0, help="seconds of video for each frame")
    add("--min-frames", type=cli.number(int, 1, 1024), default=4, help="per video; the most is --frames, by default 8")
    add("--dry-run", action="store_true", help="check the data and write OUT/dry-run/; loads no weights")

    add = parser.add_argument_group("method").add_argument
    add(
        "--geometry",
        help=f"VGGT or DINOv2 by hub id or folder, or `none` (default: a fused model's own, else {VGGT})",
    )
    add(
        "--pairs",
        type=cli.layer_pair,
        nargs="+",
        metavar="G:D",
        help="add geometry layer G after decoder layer D, or with -1 before layer 0 (default for VGGT: 11:0 17:1 23:2)",
    )
    add("--merger-width", type=cli.number(int, 1, 65536), help="of each merger's hidden layer (default: 4096)")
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
    return args


if __name__ == "__main__":
    parse_args()  # answers --help, or a wrong flag, ahead of the slow imports

import torch
import torch.nn.functional as F

from topofuse.common import ranks
from topofuse.common.errors import UserError
from topofuse.common.weights import Weights
from topofuse.fusion import FusionConfig
from topofuse.geometry import GeometryEncoder, three_depths
from topofuse.model import frozen_layers
from topofuse.model.checkpoint import Source, open_source
from topofuse.model.vlm import Vlm, settle_dtype
from topofuse.runs import dry_run, loader, mix_loader
from topofuse.runs.optimizer import Optimizer, learning_rate
from topofuse.runs.training import Run

# --- Which geometry goes where ---


def plan_fusion(args: argparse.Namespace, source: Source) -> tuple[GeometryEncoder, FusionConfig] | None:
    """The encoder and mergers of this run. A model that is fused already goes on training its own."""
    if source.geometry and source.fusion:
        own = source.geometry.weights.digest, source.fusion.pairs, source.fusion.width
        asked = (
            args.geometry and (args.geometry == "none" or Weights.find(args.geometry).digest),
            args.pairs,
            args.merger_width,
        )
        if any(wish and wish != fact for wish, fact in zip(asked, own, strict=True)):
            raise UserError(f"--model {args.model} is fused already; leave out --geometry, --pairs and --merger-width")
        return source.geometry, source.fusion
    if args.geometry == "none":
        return None

    source.backbone.check_layers("--pairs", [layer for _, layer in args.pairs] if args.pairs else [2])
    geometry = GeometryEncoder(Weights.find(args.geometry or VGGT))
    pairs = args.pairs or [(layer, index) for index, layer in enumerate(three_depths(geometry.depth))]
    if max(pairs)[0] >= geometry.depth:
        raise UserError(f"--pairs names layer {max(pairs)[0]} of {geometry.weights}, which has 0-{geometry.depth - 1}")
    return geometry, FusionConfig(pairs, width=args.merger_width or FusionConfig.width)


# --- Training ---


def train(args: argparse.Namespace, device: torch.device) -> None:
    rows = conversations.read(args.data, args.seed)
    args.steps = args.steps or math.ceil(len(rows) / args.batch_size)
    source = open_source(args.model, args.resize, "images", defaults=("paper", "images"), backbone_only=args.dry_run)
    if args.dry_run:
        ranks.first(lambda: dry_run.check(source.backbone, rows, args))
        return
    loader.check_flags(args, source.backbone)
    conversations.check_sources(rows, args)
    args.lora_layers = args.lora_layers or list(range(source.backbone.depth))
    source.backbone.check_layers("--lora-layers", args.lora_layers)
    plan = plan_fusion(args, source)
    geometry = plan[0].weights.digest if plan else "none"
    run = Run(args, {"model": source.digest(), "data": conversations.fingerprint(rows), "geometry": geometry})
    if run.finished:
        return

    # The decoder (or its adapters) and the mergers train. The tower, its projector and the geometry encoder do not.
    model = Vlm(source, device, args.dtype, run.store)
    torch.manual_seed(args.seed)
    if args.lora:
        model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)
    else:
        model.unfreeze_decoder()
    if plan:
        (model.fusion or model.add_fusion(*plan)).requires_grad_(True)
    optimizer = Optimizer(model.start_training(args.activation_checkpointing), args.weight_decay)
    collate = frozen_layers.collator(
        model, args
    )  # a batch, with what frozen weights compute for it taken from the cache

    for step in loader.steps(rows, mix_loader.SampleLoader(model.backbone, args), args, run.resume(optimizer)):
        # The loss is a mean over the answer tokens of the whole global batch.
        terms = []
        for micro in step.micro_batches:
            torch.manual_seed(micro.seed)
            batch = collate(micro.samples)
            logits, _ = model(batch)  # (M, V); the mergers add their output on the way through the decoder
            loss = F.cross_entropy(logits, batch.targets, reduction="sum") / max(step.answer_tokens, 1)
            optimizer.backward(loss, micro.last)
            terms.append({"loss": loss.detach()})

        lr = learning_rate(step.number, args)
        run.log(step, terms, lr, grad_norm=optimizer.step(lr))
        run.checkpoint_if_due(step.number, model, optimizer)
    run.finish(model)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with ranks.joined(args.device) as device:
        settle_dtype(args, device)
        train(args, device)


if __name__ == "__main__":
    cli.run(main)
