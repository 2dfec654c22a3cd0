"""Plain greedy decoding, whatever a model's generation config says: in batches, and behind a shared prefix.

Axes: B samples, T tokens, D channels. Positions are (B, T), with a further axis in front for a model with M-RoPE.
"""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from topofuse.common.errors import UserError
from topofuse.model import stock
from topofuse.model.inputs import Sample, reply_text, stock_inputs
from topofuse.model.vlm import Vlm

# Runs one more token of each row through the decoder: embeddings (B, 1, D) and their positions -> states (B, 1, D).
Advance = Callable[[Tensor, Tensor], Tensor]

# The usual batches. They do not depend on the memory that is free, so that a reply does not either.
UNRELATED = 8  # samples, each with its own frames
BRANCHES = 32  # questions behind one prefix; on Qwen3.5-4B each has a recurrent state of 29 MB
BRANCH_TOKENS = 2048  # of all those questions, padded; their mask grows with the square of this

NOT_FINITE = "the model's logits are not finite, so it has no answer; its weights may be damaged"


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
            raise UserError(NOT_FINITE)

        running = {row for row in running if chosen[row] not in stops}
        for row in running:
            replies[row].append(chosen[row])
        if not running or step == max_new_tokens:
            break
        hidden = advance(model.decoder.embed_tokens(tokens), last + step)
    return [reply_text(model.backbone, reply) for reply in replies]


def _for_stock_model(model: Vlm, sample: Sample) -> dict[str, Tensor]:
    assert sample.stock_text
    inputs = stock_inputs(model.backbone, sample.stock_text, sample.frames).to(model.device, model.dtype)
    ids = sample.ids[None].to(model.device)  # these go on with the answer, if there is one
    return {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}


@torch.no_grad()
def stock_logits(model: Vlm, sample: Sample, last: int) -> Tensor:
    """For tiled images: the stock model's float32 logits (last, V) at the sample's last tokens."""
    return model.stock(**_for_stock_model(model, sample), logits_to_keep=last).logits[0].float()


def _finite(ids: Tensor, logits: Tensor) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise UserError(NOT_FINITE)
    return logits


def _stock_reply(model: Vlm, sample: Sample, max_new_tokens: int) -> str:
    """For tiled images: the reply of the stock `generate`."""
    stops = stock.stop_tokens(model.backbone, model.stock)
    greedy = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=stops, pad_token_id=stops[0]
    )
    # A config that is only passed in would be filled up from the model's own, with its penalties and beams.
    own = model.stock.generation_config
    model.stock.generation_config = greedy
    try:
        (ids,) = model.stock.generate(**_for_stock_model(model, sample), logits_processor=[_finite])
    finally:
        model.stock.generation_config = own
    reply = [token for token in ids[len(sample.ids) :].tolist() if token not in stops]
    return reply_text(model.backbone, reply)


@torch.no_grad()
def generate(model: Vlm, samples: Sequence[Sample], max_new_tokens: int) -> list[str]:
    """The replies to one batch of unrelated samples, each computed from its pixels."""
    if any(sample.stock_text for sample in samples):
        untiled = [sample for sample in samples if not sample.stock_text]
        others = iter(generate(model, untiled, max_new_tokens) if untiled else [])
        return [_stock_reply(model, each, max_new_tokens) if each.stock_text else next(others) for each in samples]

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
    batch_size: int | None = None,
    *,
    on_reply: Callable[[int], object] | None = None,
) -> list[str]:
    """The replies to questions about the same frames, for which the encoders and the decoder see the frames only once.

    Without a `batch_size`, a batch has at most BRANCHES and BRANCH_TOKENS. After each, `on_reply` is called with
    the number of its replies; a progress bar's `update` fits.
    """
    forgets_prefix = any(model.new_cache().is_sliding)
    if not samples[0].frames or samples[0].stock_text or forgets_prefix:
        return _generate_in_batches(model, samples, max_new_tokens, batch_size or UNRELATED, on_reply)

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


def question_batches(samples: Sequence[Sample], batch_size: int | None = None) -> list[list[int]]:
    """The indices of the samples in each batch. Batches of even size, and of similar lengths, need least padding."""
    longest = max(len(sample.ids) - sample.cut for sample in samples)
    batch_size = batch_size or int(np.clip(BRANCH_TOKENS // longest, 1, BRANCHES))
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


# --- Several questions behind one prefix, without a copy of its keys and values for each ---
#
# Inside an attention layer the rows of the batch are laid end to end behind the one prefix, and a mask parts them.
# Every other part of the model sees an ordinary batch. A recurrent layer's state is small, so each row gets its own,
# and hooks let the padding of a short question pass through it without a trace.
#
# Axes: B questions, T new tokens of each, D the decoder's width.


PADDING = -1  # the owner of a token that no question attends to


def _end_to_end(tensor: Tensor) -> Tensor:
    """(..., B, T, C) -> (..., 1, B*T, C)"""
    return tensor.flatten(-3, -2).unsqueeze(-3)


def _inert_at_padding(real: Tensor, _: nn.Module, inputs: object, gate: Tensor) -> Tensor:
    """With both its gates at minus infinity, a token neither decays the recurrent state nor writes to it."""
    return gate.masked_fill(~real[..., None], -torch.inf)


def _prefix_at_padding(real: Tensor, tail: Tensor, _: nn.Module, inputs: object, projected: Tensor) -> Tensor:
    """A short convolution looks back from a question's first tokens. It must find the prefix's `tail` (K, C) there."""
    before_question = (~real).flip(1).cumsum(1).flip(1)  # (B, T): 1 at the last token of padding, 2 ahead of it
    from_tail = tail[-before_question.clamp(1, len(tail))]
    return torch.where(real[..., None], projected, from_tail.to(projected.dtype))


def least_padding(model: Vlm) -> int:
    """Where questions differ in length, each needs this much padding: as far as that convolution looks back."""
    return model.decoder.config.linear_conv_kernel_dim - 1 if model.backbone.recurrent else 0


class Branches:
    """`prefix` is a cache of `length` tokens in one row. Its earlier branches end when new ones are made."""

    def __init__(self, model: Vlm, prefix: Any, length: int, count: int) -> None:
        self.model = model
        self.length = length
        self.owners = torch.empty(0, dtype=torch.long, device=model.device)  # the row of each token after the prefix
        self.attentions = []
        self.recurrent = []  # each such layer, with the last inputs (K, C) of its convolution
        self.cache = copy.copy(prefix)
        self.cache.layers = list(prefix.layers)
        for index, layer in enumerate(model.decoder.layers):
            cached = prefix.layers[index]
            if hasattr(layer, "self_attn"):
                self.attentions.append(layer.self_attn)
                cached.keys = cached.keys[..., :length, :]
                cached.values = cached.values[..., :length, :]
            else:
                self.recurrent.append((layer.linear_attn, cached.conv_states[0][0].T))
                self.cache.layers[index] = copy.deepcopy(cached)  # its state changes in place
                self.cache.layers[index].reorder_cache(self.owners.new_zeros(count))

    def _extend(self, real: Tensor) -> Tensor:
        """Record the owners of new tokens, bool (B, T), and return what each may attend to: (1, 1, B*T, all keys)."""
        rows = torch.arange(len(real), device=real.device)[:, None].expand(real.shape).flatten()
        earlier = len(self.owners)
        self.owners = torch.cat([self.owners, rows.where(real.flatten(), PADDING)])
        own_row = (self.owners == rows[:, None]).tril(earlier)
        return F.pad(own_row, (self.length, 0), value=True)[None, None]

    def advance(self, embeddings: Tensor, positions: Tensor, real: Tensor | None = None) -> Tensor:
        """The decoder's final states (B, T, D) for new tokens of each row. `real` is False at padding on the left."""
        padded_layers = [] if real is None else self.recurrent
        if real is None:
            real = embeddings.new_ones(embeddings.shape[:2], dtype=torch.bool)
        mask = self._extend(real)

        def before(_: nn.Module, inputs: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            return inputs, options | {
                "hidden_states": _end_to_end(options["hidden_states"]),
                "position_embeddings": tuple(map(_end_to_end, options["position_embeddings"])),
                "attention_mask": mask,
            }

        def after(_: nn.Module, inputs: tuple, outputs: tuple) -> tuple:
            return outputs[0].view(embeddings.shape), *outputs[1:]

        with ExitStack() as hooks:
            for attention in self.attentions:
                hooks.enter_context(attention.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(attention.register_forward_hook(after))
            for layer, tail in padded_layers:
                hooks.enter_context(layer.in_proj_qkv.register_forward_hook(partial(_prefix_at_padding, real, tail)))
                hooks.enter_context(layer.in_proj_a.register_forward_hook(partial(_inert_at_padding, real)))
                hooks.enter_context(layer.in_proj_b.register_forward_hook(partial(_inert_at_padding, real)))
            return self.model.decode(embeddings, positions, self.cache, None)
