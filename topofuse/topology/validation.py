"""The state of the latent map, and accuracy, on held-out scenes while a model trains.

The loss can be lowered by squeezing every scene onto a line, so the ratio is never read alone.
"""

import argparse
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from topofuse.common import ranks
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data import answers
from topofuse.data.scenes import Clip, Question, by_clip
from topofuse.model import decoding
from topofuse.model.inputs import ask_again
from topofuse.model.vlm import Vlm
from topofuse.reports import stats
from topofuse.topology import pooling
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import map_metrics
from topofuse.topology.probes import Truth, probe_metrics

METRICS = ("ratio", "rsa", "effective_rank", "position_r2")


def first_clips(questions: Sequence[Question], scenes: int) -> dict[Clip, list[Question]]:
    """One clip of each of the first scenes, with its questions."""
    chosen: dict[str, tuple[Clip, list[Question]]] = {}
    for clip, asked in by_clip(questions).items():
        chosen.setdefault(clip.scene_id, (clip, asked))
    return dict([*chosen.values()][:scenes])


@torch.no_grad()
def measure(
    model: Vlm, train: Sequence[Question], val: Sequence[Question], bases: Mapping[int, Tensor | None],
    args: argparse.Namespace,
) -> Json:  # fmt: skip
    """Means over the layers in `bases`, always against the true 3D layout. The position probe is fitted on training
    scenes. A clip that cannot be read is left out and listed."""
    held = first_clips(val, args.eval_scenes)
    clips = [*first_clips(train, args.eval_scenes), *held]
    was_training, mine, skipped = model.decoder.training, {}, {}
    model.decoder.eval()
    for clip in clips[ranks.RANK :: ranks.WORLD]:
        try:
            sample = pooling.scene_sample(model.backbone, clip, args.frames, args.pool, args.threshold)
            asked = [ask_again(model.backbone, sample, question.text) for question in held.get(clip, [])]
        except UserError as error:
            skipped[clip.scene_id] = str(error)
            continue
        replies = decoding.generate_shared(model, asked, answers.reply_tokens(args.baseline)) if asked else []
        right = [answers.score(question, reply) for question, reply in zip(held.get(clip, []), replies, strict=True)]
        mine[clip] = *model.pool_objects(sample, list(bases)), right
    model.decoder.train(was_training)

    found = ranks.merged(mine)
    clips = [clip for clip in clips if clip in found]
    right = [score for clip in clips for score in found[clip][2]]
    row: Json = {"accuracy": 100 * sum(right) / len(right) if right else None, "questions": len(right)}
    row |= dict.fromkeys(METRICS) | {"skipped": ranks.merged(skipped)}
    if not right:
        return row
    truth = Truth.of(clips, pad_sequence([found[clip][1] for clip in clips], batch_first=True))
    tested = torch.tensor([clip in held for clip in clips])
    fit, test = truth.valid & ~tested[:, None], truth.valid & tested[:, None]
    layers = []
    for index, basis in enumerate(None if basis is None else basis.cpu() for basis in bases.values()):
        pooled = pad_sequence([found[clip][0][index] for clip in clips], batch_first=True)  # (C, n, D)
        tallies = map_metrics(pooled[tested], truth.coords[tested], truth.valid[tested], basis)
        if fit.sum() >= 3 and test.any():
            tallies |= probe_metrics(remove_basis(pooled, basis), truth, fit, test)
        layers.append({name: float(tally[:, 0].sum() / tally[:, 1].sum()) for name, tally in tallies.items()})
    return row | {
        name: stats.finite(sum(x[name] for x in layers) / len(layers)) for name in METRICS if name in layers[0]
    }


def collapse(start: Json, now: Json) -> str | None:
    """Why a ratio that has fallen since the start is no sign of a better map, if it is none."""
    change = {name: now[name] - start[name] for name in METRICS if None not in (now[name], start[name])}
    if change.get("ratio", 0) > -0.02:
        return None
    failing = {
        "effective_rank": change.get("effective_rank", 0) < 0 and now["effective_rank"] < 1.5,  # a line has 1
        "rsa": change.get("rsa", 0) < -0.05,
        "position_r2": change.get("position_r2", 0) < -0.1,
    }
    signs = [f"{name} from {start[name]:.2f} to {now[name]:.2f}" for name, fails in failing.items() if fails]
    return (
        f"the ratio fell, but so did {' and '.join(signs)}: the map is collapsing; lower --lambda-dir"
        if signs
        else None
    )
