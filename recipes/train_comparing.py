"""Teach a SmolVLM that finds cells, or marks, to compare two of them: the second half of recipes/pointing.sh.

From answers alone, a small model takes hundreds of steps to form that comparison. Here each visual token gets a random
number, which is added to its state along one fixed direction, and "nearer" means the lower number:

    loss = cross-entropy + read-out + POINTING * pointing

    read-out   a linear head reads a token's number at its name, and the two numbers' difference where the answer begins
    pointing   --heads go on attending from a name to its token, and two more attend from that place to the two names

So the result knows nothing of depth, and has met no encoder. Whatever trains it next must supply the numbers.

Axes: B samples, T tokens, Q questions, M answer tokens, D the decoder's width.
"""

import argparse
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from recipes import train_pointing
from topofuse import cli
from topofuse.model import Batch, Vlm
from topofuse.model.vlm import passed_through
from topofuse.training import Step
from train_fusion import ReadOut

POINTING = 0.3
GATHERING_HEADS = ((19, 2), (19, 6))  # (layer, head) for the first name and the second; untuned, each gives a name 1%
READ_LAYERS = [19, 21]
STRENGTHS = (0.7, 2.5)  # of a picture's numbers, in each coordinate; visual tokens vary by about 6 there


def make_trainable(args: argparse.Namespace, model: Vlm) -> None:
    train_pointing.make_trainable(args, model)
    model.read_numbers = ReadOut(READ_LAYERS, model.backbone.width, (1, 1)).to(model.device, model.dtype)


def with_numbers(model: Vlm, batch: Batch, numbers: Tensor, layer: int) -> Batch:
    """The batch as it enters `layer`, with the numbers (B, T) in its visual tokens."""
    with torch.no_grad(), passed_through(model.decoder.layers, range(layer, model.backbone.depth)):
        _, states = model.states(batch, [layer - 1])
    direction = torch.randn(model.backbone.width, generator=torch.Generator().manual_seed(0)).sign()  # (D,)
    strength = numbers.new_empty(len(numbers), 1).uniform_(*STRENGTHS)
    added = (strength * numbers * batch.visual)[..., None] * direction.to(model.device)
    return replace(batch, start=(layer, states[layer - 1] + added.to(model.dtype)))


def at_tokens(batch: Batch, tokens: Tensor, values: Tensor) -> Tensor:
    """Targets (B, T, 1) that are NaN but at these indices into B*T."""
    nothing = torch.full((batch.ids.numel(),), torch.nan, device=values.device)
    return nothing.index_put((tokens,), values.float()).view(*batch.ids.shape, 1)


def loss_terms(args: argparse.Namespace, model: Vlm, batch: Batch, step: Step) -> dict[str, Tensor]:
    numbers = torch.randn(batch.ids.shape, device=model.device)  # new at every step, so there is nothing to memorise
    entering = [layer - 1 for layer, _ in (*args.heads, *GATHERING_HEADS)]
    logits, states = model(with_numbers(model, batch, numbers, min(args.lora_layers)), [*READ_LAYERS, *entering])

    cells = batch.per_token["pointing"]  # (B, T, 1): at a name, the position of its cell's visual token
    is_name = cells.isfinite()
    pointed_at = numbers[..., None].gather(1, cells.nan_to_num().long())
    named = pointed_at.where(is_name, torch.nan)  # (B, T, 1): at a name, its cell's number
    names = is_name.flatten().nonzero().view(-1, 2)  # (Q, 2) indices into B*T
    first, second = named.flatten()[names].T  # each (Q,)

    # Every row comes with its kind's second option as the answer, which only holds the place.
    words = model.backbone.tokenizer([" yes", " no", " A", " B"], add_special_tokens=False)
    yes, no, a, b = (ids[-1] for ids in words.input_ids)
    is_answer = (batch.targets == no) | (batch.targets == b)  # (M,)
    second_options = batch.targets[is_answer]  # (Q,)
    first_options = torch.where(second_options == no, yes, a)
    answers = batch.targets.masked_scatter(is_answer, torch.where(first < second, first_options, second_options))
    answering = batch.predictors[is_answer]  # (Q,) indices into B*T

    looks = [(head, cells) for head in args.heads]
    for head, name in zip(GATHERING_HEADS, names.T, strict=True):
        looks.append((head, at_tokens(batch, answering, name % batch.ids.shape[1])))
    misses = sum(train_pointing.misses(model, batch, states, head, targets) for head, targets in looks)
    read = torch.cat([named, at_tokens(batch, answering, second - first)], 2)  # (B, T, 2)
    errors = model.get_submodule("read_numbers")(states, read)

    terms = {
        "cross_entropy": F.cross_entropy(logits, answers, reduction="sum") / step.answer_tokens,
        "read_out": errors.sum() / step.count("pointing"),
        "pointing": misses / step.count("pointing"),
    }
    return terms | {"loss": terms["cross_entropy"] + terms["read_out"] + POINTING * terms["pointing"]}


def main(argv: list[str] | None = None) -> None:
    args = train_pointing.parse_args(argv, __doc__)
    train_pointing.set_up(args, whole=True).train(partial(make_trainable, args), partial(loss_terms, args))


if __name__ == "__main__":
    cli.run(main)
