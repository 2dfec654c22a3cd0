"""Teach SmolVLM where a cell or a mark is: a copy of train_fusion.py with no encoder, and one term for a loss.

A small model does not learn from answers alone what "C4" refers to. So at the last token of a cell's name, a few
attention heads are trained to attend to that cell's visual token:

    loss = mean over names and --heads of -log(the head's attention to that token)

It needs no depth and no answers. --data is any folder of single views. Each of its rows names two random cells, or,
if its kind is nearer_mark, two random marks.

Axes: B samples, T tokens, D the decoder's width, K a head's.
"""

import argparse
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL.Image import Transpose
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from topofuse import UserError, cli
from topofuse.data import cells, marks
from topofuse.data.conversations import TrainingRow
from topofuse.data.scenes import Question
from topofuse.media import open_frames
from topofuse.model import TRAINING, Batch, Preprocessing, Sample, Vlm, find_model, tokens_at
from topofuse.model.vlm import passed_through
from topofuse.training import Conversations, Run, Step


def parse_args(argv: list[str] | None = None, description: str = __doc__) -> argparse.Namespace:
    parser = cli.Parser(description, manifest="run.json")
    cli.add_model_flags(parser, default_resize="native", default_frames="all")
    cli.add_conversation_flags(parser)

    add = parser.add_argument_group("method").add_argument
    add(
        "--heads",
        type=cli.layer_pair,
        nargs="+",
        metavar="LAYER:HEAD",
        default=[(15, 6), (17, 0)],
        help="the default ones attend most to a named object in the untuned SmolVLM-256M",
    )
    add("--lora-layers", type=cli.layers, default=list(range(8, 18)), help="e.g. 8-17")
    cli.add_lora_flags(add)
    cli.add_training_flags(
        parser, steps=800, batch_size=24, lr=1e-3, schedule="cosine", warmup=20, weight_decay=0.0, save_every=100
    )
    return parser.parse_args(argv)


def make_trainable(args: argparse.Namespace, model: Vlm) -> None:
    model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)


def about_cells(row: TrainingRow, rng: np.random.Generator) -> tuple[Question, np.ndarray]:
    """A question about two random cells, and the numbers of their visual tokens."""
    pair = rng.choice(cells.SIDE**2, 2, replace=False)
    return replace(row.question, text=cells.question(*pair), answer="no", kind=cells.KIND, options=("yes", "no")), pair


def about_marks(row: TrainingRow, rng: np.random.Generator) -> tuple[Question, np.ndarray]:
    """The same for two of the picture's marks. A mark's token is the one under its label, which shows its letter."""
    clip = row.question.clip
    points = marks.labels(open_frames(clip.folder).size(0), clip.marks()).clip(min=0)
    pair = rng.choice(len(points), 2, replace=False)
    columns, rows = (points[pair] * cells.SIDE).astype(int).T
    question = replace(row.question, text=marks.question(*pair), answer=marks.OPTIONS[1])
    return question, rows * cells.SIDE + columns


def load_sample(data: Conversations, whole: bool, row: TrainingRow) -> Sample:
    """The target at a name is the position of its visual token. Unless `whole`, the text ends at the second name."""
    is_marked = row.question.kind == marks.KIND
    rng = np.random.default_rng(zlib.crc32(row.id.encode()))
    question, pair = (about_marks if is_marked else about_cells)(row, rng)
    ends = [end for end, _ in question.pointers]
    text = question.text if whole else question.text[: ends[-1] + 1]
    sample = data.load(replace(row, content=replace(question, text=text)))
    if sample.layout.grids != ((cells.SIDE, cells.SIDE),):
        raise UserError(f"pointing needs one frame of {cells.SIDE} x {cells.SIDE} visual tokens")

    if not is_marked:
        # Rendered scenes have the sky at the top. Turned at random, a token's content does not tell where it is.
        turn = Transpose(zlib.crc32(question.clip.id.encode()) % len(Transpose))
        sample.frames = [sample.frames[0].transpose(turn)]

    names = tokens_at(data.backbone, sample.layout, text, ends)
    sample.per_token["pointing"] = torch.full((len(sample.ids), 1), torch.nan)
    sample.per_token["pointing"][names] = sample.visual.nonzero()[pair].float()
    return sample


def log_attention(model: Vlm, batch: Batch, state: Tensor, layer: int, head: int) -> Tensor:
    """One head's (B, T, T), from the state (B, T, D) that enters its layer. The decoder's own is never formed."""
    block = model.decoder.layers[layer]
    attention = block.self_attn
    normal = block.input_layernorm(state)
    queries = attention.q_proj(normal).unflatten(2, (-1, attention.head_dim))[:, :, head]  # (B, T, K)
    keys = attention.k_proj(normal).unflatten(2, (-1, attention.head_dim))[:, :, head // attention.num_key_value_groups]
    queries, keys = apply_rotary_pos_emb(
        queries[:, None], keys[:, None], *model.decoder.rotary_emb(state, batch.positions)
    )

    scores = queries.float() @ keys.float().mT * attention.scaling  # (B, 1, T, T)
    allowed = torch.ones_like(scores, dtype=torch.bool).tril() if batch.mask is None else batch.mask
    return scores.masked_fill(~allowed, -torch.inf).log_softmax(3)[:, 0]


def misses(model: Vlm, batch: Batch, states: dict[int, Tensor], head: tuple[int, int], targets: Tensor) -> Tensor:
    """The sum of -log(a head's attention) from each token to its target, which is a position or NaN: (B, T, 1)."""
    layer, number = head
    attention = log_attention(model, batch, states[layer - 1], layer, number)
    return -attention.gather(2, targets.nan_to_num().long()).where(targets.isfinite(), 0).sum()


def loss_terms(args: argparse.Namespace, model: Vlm, batch: Batch, step: Step) -> dict[str, Tensor]:
    entering = [layer - 1 for layer, _ in args.heads]
    with passed_through(model.decoder.layers, range(max(entering) + 1, model.backbone.depth)):  # no answer is needed
        _, states = model.states(batch, entering)
    by_head = [misses(model, batch, states, head, batch.per_token["pointing"]) for head in args.heads]
    return {"loss": torch.stack(by_head).mean() / step.count("pointing")}


def set_up(args: argparse.Namespace, whole: bool) -> Run:
    args.clips_as = "images"
    spec = find_model(args, default=Preprocessing(TRAINING), backbone_only=args.dry_run)
    spec.backbone.check_layers(
        "--heads", [layer for layer, _ in args.heads], lowest_trained=max(min(args.lora_layers), 1)
    )
    data = Conversations(args, spec, None)
    if not all(isinstance(row.content, Question) for row in data.rows):
        raise UserError("--data must be folders of scenes")
    if len({row.question.kind == marks.KIND for row in data.rows}) > 1:
        raise UserError(f"--data mixes {marks.KIND} with other kinds; teach cells and marks one after the other")
    return Run(args, spec, data, partial(load_sample, data, whole))


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    set_up(args, whole=False).train(partial(make_trainable, args), partial(loss_terms, args))


if __name__ == "__main__":
    cli.run(main)
