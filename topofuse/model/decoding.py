"""Plain greedy decoding, whatever a model's generation config says: in batches, and behind a shared prefix."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from topofuse.common.errors import UserError
from topofuse.model.inputs import Sample, answer_frame
from topofuse.model.vlm import Vlm


def _continue(model: Vlm, hidden: Tensor, cache: Any, mask: Tensor, last: Tensor, max_new_tokens: int) -> list[str]:
    """Decode from the prompts' final states (B, T, D). `last` (..., B, 1) is each prompt's last position: a prompt
    ends in text, so that is its largest position on every axis. Geometry has entered the cache already."""
    tokenizer, configured = model.backbone.tokenizer, model.stock.generation_config.eos_token_id
    end_of_turn = tokenizer.encode(answer_frame(model.backbone)[1], add_special_tokens=False)[0]
    stops = {end_of_turn, tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    replies: list[list[int]] = [[] for _ in hidden]
    running = set(range(len(hidden)))
    for step in range(1, max_new_tokens + 1):
        best, tokens = model.stock.lm_head(hidden[:, -1:]).max(-1)  # (B, 1)
        chosen = tokens.where(best.isfinite(), -1)[:, 0].tolist()
        if -1 in chosen:
            raise UserError("the model's logits are not finite, so it has no answer; its weights may be damaged")
        running = {row for row in running if chosen[row] not in stops}
        for row in running:
            replies[row].append(chosen[row])
        if not running or step == max_new_tokens:
            break
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        hidden = model.decode(model.decoder.embed_tokens(tokens), last + step, cache, mask)
    return [tokenizer.decode(reply, skip_special_tokens=True).strip() for reply in replies]


@torch.no_grad()
def generate(model: Vlm, samples: Sequence[Sample], max_new_tokens: int) -> list[str]:
    """One batch of unrelated samples, each computed from its pixels."""
    batch, cache = model.collate(samples, pad_left=True), model.new_cache()
    assert batch.mask is not None
    hidden, _ = model.states(batch, cache=cache)
    return _continue(model, hidden, cache, batch.mask, batch.positions[..., -1:], max_new_tokens)


@torch.no_grad()
def generate_shared(model: Vlm, samples: Sequence[Sample], max_new_tokens: int, batch_size: int = 16) -> list[str]:
    """Questions about the same frames. The encoders and the decoder's pass over the frames run once for all."""
    first = samples[0]
    if not first.frames:
        return [
            r
            for i in range(0, len(samples), batch_size)
            for r in generate(model, samples[i : i + batch_size], max_new_tokens)
        ]
    cut = first.cut
    if not all(torch.equal(sample.ids[:cut], first.ids[:cut]) for sample in samples):
        raise ValueError("these samples do not share their tokens up to the last visual one")
    whole, prefix = model.collate([first]), model.new_cache()
    start = whole.positions[..., cut : cut + 1]  # M-RoPE's counter does not equal the number of tokens
    model.states(whole.head(cut), cache=prefix)

    # Padding goes between the prefix and a question. It would still pass through a recurrent layer, so a backbone
    # that has those batches only questions of one length.
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        groups[len(sample.ids) * model.backbone.recurrent].append(index)
    replies: dict[int, str] = {}
    for chunk in (group[i : i + batch_size] for group in groups.values() for i in range(0, len(group), batch_size)):
        questions = [samples[index].ids[cut:] for index in chunk]
        ids, real = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
            for rows in (questions, [torch.ones_like(question, dtype=torch.bool) for question in questions])
        )
        positions, mask = start + (real.cumsum(1) - 1).clamp(min=0), torch.nn.functional.pad(real, (cut, 0), value=True)
        cache = copy.deepcopy(prefix)  # recurrent states are overwritten in place
        cache.reorder_cache(torch.zeros(len(chunk), dtype=torch.long, device=model.device))
        hidden = model.decode(model.backbone.embed(model.stock, ids), positions, cache, mask)
        replies |= dict(
            zip(chunk, _continue(model, hidden, cache, mask, positions[..., -1:], max_new_tokens), strict=True)
        )
    return [replies[index] for index in range(len(samples))]
