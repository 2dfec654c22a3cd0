"""The frozen-layer cache: nothing below the first layer that trains ever changes, so a step starts at that layer.

Attention is causal, so a sample splits after its last visual token into three entries of the store:

    clip   the state that enters the first trained layer, up to that token; the same for every question
    keys   those tokens' keys and values in the layers below, which a new question attends to
    text   the state that enters the first trained layer, for the tokens after it
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from topofuse.common import files, ranks
from topofuse.model.batch import Batch
from topofuse.model.inputs import Sample
from topofuse.model.vlm import Vlm, passed_through


def obstacle(model: Vlm, first: int, max_tokens: int) -> str | None:
    """Why starting at layer `first` would not give the plain path's result, if it would not."""
    config = model.decoder.config
    if model.decoder_trains or not first:
        return "layer 0 trains"
    if model.fusion and any(parameter.requires_grad for parameter in model.fusion.parameters()):
        return "the mergers train"
    if model.fusion and any(layer >= first for _, layer in model.fusion.config.pairs):
        return f"geometry is added after layer {first}, the first that trains"
    if config.attention_dropout:
        return "the frozen layers have dropout"
    if config.rope_parameters["rope_type"] == "dynamic" and max_tokens > config.max_position_embeddings:
        return f"past {config.max_position_embeddings} tokens, which --max-tokens allows, RoPE depends on the length"
    return None


def collator(model: Vlm, args: argparse.Namespace) -> Callable[[Sequence[Sample]], Batch]:
    """`model.collate` for a training loop, with as much taken from the cache as is exact. Says how much that is."""
    first = min(args.lora_layers)
    if args.no_frozen_cache:
        return model.collate
    if reason := obstacle(model, first, args.max_tokens):
        ranks.say(f"caching the encoders' features, and no decoder layer: {reason}")
        return model.collate
    ranks.say(
        f"caching the state that enters layer {first}"
        + "; a recurrent state is not stored, so a new question starts from the cached vision features"
        * model.backbone.recurrent
    )
    return FrozenLayers(model, first).collate


class FrozenLayers:
    def __init__(self, model: Vlm, first: int) -> None:
        self.model, self.first, source = model, first, model.source
        fusion = (model.geometry.name, asdict(model.fusion.config)) if model.geometry and model.fusion else None
        self.name = files.digest(source.digest(), fusion, model.features.settings, first)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        states = pad_sequence([self._entering(sample) for sample in samples], batch_first=True)  # (B, T, D)
        return replace(self.model.pad(samples), start=(self.first, states))

    def _lower_layers(self, batch: Batch, cache: object) -> Tensor:
        decoder, was_training = self.model.decoder, self.model.decoder.training
        decoder.eval()  # in training mode, activation checkpointing would discard the keys
        with passed_through(decoder.layers, range(self.first, len(decoder.layers))):
            state = self.model.states(batch, [self.first], cache)[1][self.first][0]
        decoder.train(was_training)
        return state

    @torch.no_grad()
    def _entering(self, sample: Sample) -> Tensor:
        """The state (T, D) that enters the first trained layer."""
        model, store, cut = self.model, self.model.features.store, sample.cut
        if not cut:
            return self._lower_layers(model.collate([sample]), None)
        content = self.name, sample.pixels, asdict(sample.layout), sample.ids[:cut].tolist()
        clip_key, keys_key = files.digest(content, "clip"), files.digest(content, "keys")
        text_key = files.digest(clip_key, sample.ids[cut:].tolist(), sample.segments[cut:].tolist())
        clip, text = store.get("clip", clip_key, model.device), store.get("text", text_key, model.device)
        if clip and text:
            return torch.cat([clip["state"], text["state"]])

        cache = model.new_cache()
        if clip and (keys := store.get("keys", keys_key, model.device)):
            for layer in range(self.first):
                cache.update(keys["keys"][layer], keys["values"][layer], layer)
        else:
            state = self._lower_layers(model.collate([sample]).head(cut), cache)
            # The keys are several times the size of the state, and a pack may be all that is ever asked of its clip.
            if (clip or sample.questions == 1) and not model.backbone.recurrent:
                below = cache.layers[: self.first]
                keys = {name: torch.stack([getattr(layer, name) for layer in below]) for name in ("keys", "values")}
                store.put("keys", keys_key, keys)
            clip = clip or store.put("clip", clip_key, {"state": state})
        text = text or store.put("text", text_key, {"state": self._lower_layers(model.pad([sample]).tail(cut), cache)})
        return torch.cat([clip["state"], text["state"]])
