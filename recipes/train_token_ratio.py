"""train_fusion.py, with the Dirichlet ratio of the visual tokens in the place of --read-depth's squared error.

It takes the same flags: --read-depth is the ratio's weight, and --read-depth-layers are its layers.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import train_fusion
from topofuse import UserError, cli
from topofuse.data.conversations import TrainingRow
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.model import TRAINING, Batch, Preprocessing, Sample, Vlm, find_model
from topofuse.topology.pooling import Pooling, ratio_count, scene_sample
from topofuse.training import Conversations, Run, Step
from train_fusion import Readings


def load_sample(data: Conversations, readings: Readings, row: TrainingRow) -> Sample:
    """Each visual token is an object, placed by depth."""
    sample = train_fusion.load_sample(data, readings, row)
    pooling = Pooling("tokens", threshold=0, frames=data.sampling.frames)
    objects = scene_sample(data.backbone, row.question.clip, pooling).objects
    assert objects
    objects.weights = F.pad(objects.weights, (0, len(sample.ids) - objects.weights.shape[1]))
    sample.objects = objects
    return sample


def loss_terms(args: argparse.Namespace, readings: Readings, model: Vlm, batch: Batch, step: Step) -> dict[str, Tensor]:
    layers = [layer for reading in readings.values() for layer in reading.layers]
    logits, states = model(batch, layers + args.read_depth_layers)
    terms = {"cross_entropy": F.cross_entropy(logits, batch.targets, reduction="sum") / step.answer_tokens}
    terms |= train_fusion.read_out_terms(readings, model, batch, states, step)

    objects = batch.objects
    ratio_of = partial(pooled_dirichlet_ratio, weights=objects.weights, coords=objects.coords, valid=objects.valid)
    ratios = torch.stack([ratio_of(states[layer]) for layer in args.read_depth_layers]).mean(0)  # (B,)
    terms["ratio"] = (ratios * batch.questions).sum() / max(step.total(ratio_count), 1)

    read_outs = sum(reading.weight * terms[name] for name, reading in readings.items())
    return terms | {"loss": terms["cross_entropy"] + read_outs + args.read_depth * terms["ratio"]}


def main(argv: list[str] | None = None) -> None:
    args = train_fusion.parse_args(argv)
    if args.read_depth is None or args.distill is not None:
        raise UserError("give the ratio's weight as --read-depth, and no --distill")
    args.clips_as = "images"
    spec = find_model(args, default=Preprocessing(TRAINING), backbone_only=args.dry_run)
    train_fusion.choose_layers(args, spec)
    encoder = train_fusion.choose_encoder(args, spec)
    data = Conversations(args, spec, encoder)
    readings = train_fusion.choose_readings(args, data)
    del readings["read_depth"]

    run = Run(args, spec, data, partial(load_sample, data, readings), encoder)
    run.train(partial(train_fusion.make_trainable, args, encoder, readings), partial(loss_terms, args, readings))


if __name__ == "__main__":
    cli.run(main)
