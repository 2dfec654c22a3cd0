"""Plain greedy decoding, whatever a model's generation config says: in batches, and behind a shared prefix.

Axes: B samples, T tokens, D channels. Positions are (B, T), with a further axis in front for a model with M-RoPE.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from topofuse.common.errors import UserError
from topofuse.model import stock
from topofuse.model.inputs import Sample
from topofuse.model.shared_prefix import Branches, least_padding
from topofuse.model.vlm import Vlm

# Runs one more token of each row through the decoder: embeddings (B, 1, D) and their positions -> states (B, 1, D).
Advance = Callable[[Tensor, Tensor], Tensor]


def _continue(model: Vlm, hidden: Tensor, last: Tensor, max_new_tokens: int, advance: Advance) -> list[str]:
    """Decode the replies, starting from the prompts' final states `hidden` (B, T, D).

    `last` (..., B, 1) is each prompt's last position. A prompt ends in text, so that is its largest position on every
    axis, and new tokens count on from it. Geometry is not added here, because it has entered the cache already.
    """
    stops = stock.stop_tokens(model.backbone, model.stock)
    replies: list[list[int]] = [[] for _ in hidden]
    running = set(range(len(hidden)))
    for step in range(1, max_new_tokens + 1):
        logits = model.stock.lm_head(hidden[:, -1:])
        best, tokens = logits.max(-1)  # each (B, 1)

        # A row whose best logit is not finite is marked with -1, so that one read from the device tells us both.
        chosen = tokens.where(best.isfinite(), -1)[:, 0].tolist()
        if -1 in chosen:
            raise UserError("the model's logits are not finite, so it has no answer; its weights may be damaged")

        running = {row for row in running if chosen[row] not in stops}
        for row in running:
            replies[row].append(chosen[row])
        if not running or step == max_new_tokens:
            break
        hidden = advance(model.decoder.embed_tokens(tokens), last + step)
    return [model.backbone.tokenizer.decode(reply, skip_special_tokens=True).strip() for reply in replies]


@torch.no_grad()
def generate(model: Vlm, samples: Sequence[Sample], max_new_tokens: int) -> list[str]:
    """The replies to one batch of unrelated samples, each computed from its pixels."""
    batch = model.collate(samples, pad_left=True)
    mask = batch.mask
    cache = model.new_cache()

    def advance(embeddings: Tensor, positions: Tensor) -> Tensor:
        nonlocal mask
        assert mask is not None
        mask = F.pad(mask, (0, 1), value=True)
        return model.decode(embeddings, positions, cache, mask)

    hidden, _ = model.states(batch, cache=cache)
    return _continue(model, hidden, batch.positions[..., -1:], max_new_tokens, advance)


@torch.no_grad()
def generate_shared(
    model: Vlm,
    samples: Sequence[Sample],
    max_new_tokens: int,
    batch_size: int = 16,
    *,
    on_reply: Callable[[int], object] | None = None,
) -> list[str]:
    """The replies to questions about the same frames, for which the encoders and the decoder see the frames only once.

    After each batch, `on_reply` is called with the number of replies in that batch. A progress bar's `update` fits.
    """
    if not samples[0].frames or any(model.new_cache().is_sliding):  # a sliding window would forget the prefix
        return _generate_in_batches(model, samples, max_new_tokens, batch_size, on_reply)

    # The prefix, which is everything up to the last visual token, goes through the model once.
    first = samples[0]
    cut = first.cut
    if not all(torch.equal(sample.ids[:cut], first.ids[:cut]) for sample in samples):
        raise ValueError("these samples do not share their tokens up to the last visual one")
    whole = model.collate([first])
    prefix = model.new_cache()
    model.states(whole.head(cut), cache=prefix)
    start = whole.positions[..., cut : cut + 1]  # with M-RoPE the next position is not the number of tokens

    replies: dict[int, str] = {}
    for indices in question_batches(samples, batch_size):
        questions = [samples[index].ids[cut:] for index in indices]
        texts = _answer_behind_prefix(model, prefix, cut, start, questions, max_new_tokens)
        replies.update(zip(indices, texts, strict=True))
        if on_reply is not None:
            on_reply(len(texts))
    return [replies[index] for index in range(len(samples))]


def _generate_in_batches(
    model: Vlm,
    samples: Sequence[Sample],
    max_new_tokens: int,
    batch_size: int,
    on_reply: Callable[[int], object] | None,
) -> list[str]:
    """The replies to samples that have no prefix to share."""
    for sample in samples:
        sample.recurs = True  # they may still share their frames' features
    replies = []
    for begin in range(0, len(samples), batch_size):
        texts = generate(model, samples[begin : begin + batch_size], max_new_tokens)
        replies.extend(texts)
        if on_reply is not None:
            on_reply(len(texts))
    return replies


def question_batches(samples: Sequence[Sample], batch_size: int) -> list[list[int]]:
    """The indices of the samples in each batch. Batches of even size, and of similar lengths, need least padding."""
    by_length = np.argsort([len(sample.ids) for sample in samples], kind="stable")
    return [batch.tolist() for batch in np.array_split(by_length, math.ceil(len(samples) / batch_size))]


def _answer_behind_prefix(
    model: Vlm, prefix: Any, cut: int, start: Tensor, questions: list[Tensor], max_new_tokens: int
) -> list[str]:
    """The replies to one batch of questions. `prefix` caches the `cut` tokens before them; they begin at `start`."""
    ones = [torch.ones_like(question, dtype=torch.bool) for question in questions]
    ids = pad_sequence(questions, batch_first=True, padding_side="left").to(model.device)  # (B, T)
    real = pad_sequence(ones, batch_first=True, padding_side="left").to(model.device)  # False at the padding
    if len({len(question) for question in questions}) > 1:
        ids = F.pad(ids, (least_padding(model), 0))
        real = F.pad(real, (least_padding(model), 0))
    positions = start + (real.cumsum(1) - 1).clamp(min=0)

    branches = Branches(model, prefix, cut, len(questions))
    hidden = branches.advance(model.backbone.embed(model.stock, ids), positions, real)
    return _continue(model, hidden, positions[..., -1:], max_new_tokens, branches.advance)
