"""Sharpen a VLM's latent map of 3D scenes: Section 5 and Appendix H of the topology paper.

LoRA on a band of middle layers learns to answer questions about rendered scenes, while a second term pulls the
vectors of objects that are close in the scene towards each other:

    loss = answer cross-entropy + lambda * mean over the loss layers of the Dirichlet ratio R (Eq. 17)

Reads a folder from render_scenes.py, and the band and identity basis from probe.py. Writes metrics.jsonl, curves.png,
checkpoints/ and final/, which peft and every script here open. The same command again resumes.

    torchrun --nproc-per-node 4 train_dirichlet.py --model MODEL --data data/synspat --probe out/probe --out out/run
    python train_dirichlet.py --model HuggingFaceTB/SmolVLM-256M-Instruct --data data/small --probe out/probe \\
        --out out/run --steps 20 --warmup 2

Axes: B samples, T tokens, D the decoder's width, n objects, M answer tokens, V the vocabulary.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from topofuse import cli, folders, hub, loader, ranks, synspat, topology
from topofuse.backbones import Backbone
from topofuse.errors import UserError
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.model import Vlm, settle_dtype
from topofuse.optimizer import Optimizer, learning_rate
from topofuse.runs import Run
from topofuse.samples import Sample
from topofuse.sources import Source, open_source

# --- Settings: the defaults are Appendix H's ---


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    cli.add_model_flags(parser, default_resize="the probe's")
    add = parser.add_argument_group("files").add_argument
    add("--data", type=Path, required=True, help="folder from render_scenes.py; train.jsonl is used")
    add("--probe", type=Path, required=True, help="folder from `probe.py layers` on this model or its base")
    add("--out", type=Path, required=True, help="folder to write")

    add = parser.add_argument_group("method").add_argument
    add("--lambda-dir", type=cli.number(float, 0), default=1.0, help="weight of the ratio; 0 is plain LoRA")
    add("--loss-layers", type=cli.layers, help="e.g. 15-19 (default: the probe's, or the middle five of --lora-layers)")
    add(
        "--threshold", type=cli.number(float, 0, 1), help="share of a token an object must cover (default: the probe's)"
    )
    add("--lora-layers", type=cli.layers, help="e.g. 13-21 (default: the probe's)")
    cli.add_lora_flags(add)

    cli.add_training_flags(
        parser, steps=500, batch_size=4, lr=1e-4, schedule="constant", warmup=50, weight_decay=0.0, save_every=100
    )
    return parser.parse_args(argv)


# --- Data ---


def load_sample(backbone: Backbone, args: argparse.Namespace, question: synspat.Question) -> Sample:
    """The frames, the question and its answer, and the weights that pool each object's tokens."""
    return topology.scene_sample(backbone, question.clip, args.frames, args.threshold, question.text, question.answer)


def open_probe(args: argparse.Namespace) -> tuple[Source, dict[int, Tensor]]:
    """Fill in the flags that default to the probe's. Returns the model's source and a (D, k) basis per loss layer."""
    if not (args.probe / "report.json").is_file():
        raise UserError(f"--probe {args.probe} has no report.json; run `probe.py layers` to the end first")
    report = folders.read_stored(args.probe / "report.json")
    source = open_source(args.model, args.resize, default_resize=report["resize"])
    if report["origin"] != source.origin:
        raise UserError(f"--probe {args.probe} was made for another model; run `probe.py layers` on {args.model}")

    if args.threshold is None:
        args.threshold = report["flags"]["threshold"]
    args.frames = args.frames or report["flags"]["frames"]
    if args.lora_layers and not args.loss_layers:
        args.loss_layers = args.lora_layers[max(len(args.lora_layers) - 5, 0) // 2 :][:5]
    args.lora_layers = args.lora_layers or report["lora_layers"]
    args.loss_layers = args.loss_layers or report["loss_layers"]
    source.backbone.check_layers("--lora-layers", args.lora_layers)
    source.backbone.check_layers("--loss-layers", args.loss_layers)
    if min(args.loss_layers) < min(args.lora_layers):
        raise UserError(f"--loss-layers start below the first LoRA layer, {args.lora_layers[0]}, where nothing trains")

    bases = hub.read_tensors(args.probe / "basis.safetensors")
    return source, {layer: bases[f"layer_{layer}"] for layer in args.loss_layers}


# --- Training ---


def train(args: argparse.Namespace, device: torch.device) -> None:
    micro_batches = loader.micro_batch_count(args)
    rows = synspat.read(args.data, "train")
    source, bases = open_probe(args)
    probe = folders.digest(args.probe / "basis.safetensors")
    run = Run(args, {"model": source.digest(), "data": synspat.fingerprint(rows), "probe": probe})
    if run.finished:
        return

    # Only the new adapters train. The mergers of a fused model keep running, frozen.
    model = Vlm(source, device, args.dtype, args.cache_dir)
    torch.manual_seed(args.seed)
    model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)
    bases = {layer: basis.to(device) for layer, basis in bases.items()}
    optimizer = Optimizer(model.start_training(args.activation_checkpointing), args.weight_decay, micro_batches)

    for step in loader.steps(rows, partial(load_sample, model.backbone, args), args, run.resume(optimizer)):
        # Each term is a mean over the whole global batch: of answer tokens, and of scenes with three valid objects.
        scenes = sum(ranks.gather(sum(topology.counts(s) for _, samples in step.micro_batches for s in samples)))
        terms = []
        for seed, samples in step.micro_batches:
            torch.manual_seed(seed)
            batch = model.collate(samples)
            logits, states = model(batch, args.loss_layers)  # (M, V), and (B, T, D) for each loss layer
            cross_entropy = F.cross_entropy(logits, batch.targets, reduction="sum") / max(step.answer_tokens, 1)

            scene = batch.objects  # weights (B, n, T), coords (B, n, 3), valid (B, n)
            ratios = [
                pooled_dirichlet_ratio(states[layer], scene.weights, scene.coords, scene.valid, basis=bases[layer])
                for layer in args.loss_layers
            ]  # each (B,)
            ratio = torch.stack(ratios).mean(0).sum() / max(scenes, 1)

            loss = cross_entropy + args.lambda_dir * ratio
            optimizer.backward(loss)
            terms.append({"loss": loss.detach(), "cross_entropy": cross_entropy.detach(), "ratio": ratio.detach()})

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
