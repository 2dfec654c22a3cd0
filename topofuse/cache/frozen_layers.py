"""The frozen-layer cache: nothing below the first layer that trains ever changes, so a step starts at that layer.

Attention is causal, so a sample splits after its last visual token into three entries of the cache:

    clip   the state that enters the first trained layer, up to that token; the same for every question
    keys   those tokens' keys and values in the layers below, which a new question attends to
    text   the state that enters the first trained layer, for the tokens after it
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from topofuse.cache.features import module_digest
from topofuse.common import files, ranks
from topofuse.common.code import code_digest
from topofuse.model.batch import Batch, pad
from topofuse.model.inputs import Sample
from topofuse.model.vlm import Vlm, passed_through


class LayerKeys(NamedTuple):
    """Each field's name is its entry's kind in the cache."""

    clip: str
    keys: str
    text: str


def layer_keys(model_key: str, fused_below: bool, sample: Sample, recurrent: bool = False) -> LayerKeys:
    """Only an operator that acts below the first trained layer makes its state depend on what the encoder sees."""
    cut = sample.cut
    seen = sample.geometry_pixels if fused_below else sample.pixels
    ids = sample.ids if recurrent and sample.starts else sample.ids[:cut]  # such a pack runs in one piece
    content = (model_key, sample.pixels, seen, asdict(sample.layout), ids.tolist())
    clip = files.digest(content, "clip")
    text = files.digest(clip, sample.ids[cut:].tolist(), sample.segments[cut:].tolist())
    return LayerKeys(clip, files.digest(content, "keys"), text)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def first_trained_layer(model: Vlm) -> int:
    """0 if no layer trains, since there is then no telling which will be read."""
    for index, layer in enumerate(model.decoder.layers):
        if _trains(layer):
            return index
    return 0


def is_fused_above(model: Vlm, first: int) -> bool:
    """Whether the model has mergers, and none of them changes the state that enters layer `first`."""
    return model.fusion is not None and all(layer >= first for layer in model.fusion.decoder_layers)


def is_fused_below(model: Vlm, first: int) -> bool:
    """Whether the model has a merger that changes the state that enters layer `first`."""
    return model.fusion is not None and not is_fused_above(model, first)


def obstacle(model: Vlm, first: int, max_tokens: int) -> str | None:
    """Why starting at layer `first` would not give the plain path's result, if it would not."""
    config = model.decoder.config
    if model.decoder_trains or not first:
        return "layer 0 trains"
    if model.fusion and is_fused_below(model, first):
        if _trains(model.fusion):
            return "the mergers train"
        if any(layer >= first for layer in model.fusion.decoder_layers):
            return f"geometry is added after layer {first}, the first that trains"
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.decoder.layers[:first].modules()):
        return f"a layer below {first} has a hook"
    if config.attention_dropout:
        return "the frozen layers have dropout"
    if config.rope_parameters["rope_type"] == "dynamic" and max_tokens > config.max_position_embeddings:
        return f"past {config.max_position_embeddings} tokens, which --max-tokens allows, RoPE depends on the length"
    return None


class Collator:
    """`model.collate` for a training loop, starting above the frozen layers if there are such."""

    def __init__(self, model: Vlm, frozen: "FrozenLayers | None" = None) -> None:
        self.model = model
        self.frozen = frozen

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        return (self.frozen or self.model).collate(samples)


def collator(model: Vlm, max_tokens: int) -> Collator:
    """One that takes as much from the cache as is exact. Says how much that is."""
    if not model.features.cache.memory_bytes:  # the plain path, which keeps nothing
        return Collator(model)
    first = first_trained_layer(model)
    if reason := obstacle(model, first, max_tokens):
        ranks.say(f"caching the encoders' features, and no decoder layer: {reason}")
        return Collator(model)
    message = f"caching the state that enters layer {first}"
    if model.backbone.recurrent:
        message += "; a recurrent state is not stored, so a new question starts from the cached vision features"
    ranks.say(message)
    return Collator(model, FrozenLayers(model, first))


class FrozenLayers:
    def __init__(self, model: Vlm, first: int) -> None:
        self.model = model
        self.first = first
        self.cache = model.features.cache
        self.fused_above = is_fused_above(model, first)
        self.fused_below = is_fused_below(model, first)

        # Every key starts from all that decides what the lower layers compute.
        fusion = None
        if model.geometry and model.fusion and self.fused_below:
            operator = (model.fusion.pairs, model.fusion.settings, module_digest(model.fusion))
            fusion = (model.geometry.cache_key, operator, model.spec.geometry_control)
        lower_modules = model.decoder.layers[:first].modules()
        code = code_digest([type(model), type(model.backbone), *map(type, lower_modules)])
        model_key = files.digest(model.spec.digest(), fusion, model.features.settings, first, code)
        # It holds no weights, so a worker can have it.
        self.keys = partial(layer_keys, model_key, self.fused_below, recurrent=model.backbone.recurrent)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        needs_tower = self.first < self.model.backbone.deep_levels  # some of its features are still to be added
        for sample in samples:
            sample.recurs |= needs_tower
        states = pad_sequence([self._entering(sample) for sample in samples], batch_first=True)  # (B, T, D)
        batch = pad(self.model.backbone, self.model.stock, samples)
        if needs_tower:
            batch = self._with_vision(batch)
        if self.fused_above:
            batch.geometry = self.model.geometry_of(samples)
        return replace(batch, start=(self.first, states))

    def _with_vision(self, batch: Batch) -> Batch:
        vision = [self.model.features.vision(sample) for sample in batch.samples if sample.frames]
        return replace(batch, vision=torch.cat(vision)) if vision else batch

    def _from_pixels(self, sample: Sample) -> Batch:
        """A batch of one row, with the features that the frozen layers need."""
        if self.fused_above:
            return self._with_vision(pad(self.model.backbone, self.model.stock, [sample]))
        return self.model.collate([sample])

    def _lower_layers(self, batch: Batch, keys_and_values: Any) -> Tensor:
        """Run a batch of one row through the frozen layers alone: (T, D)."""
        layers = self.model.decoder.layers
        # What is cached must be free of dropout.
        with self.model.evaluating(), passed_through(layers, range(self.first, len(layers))):
            _, states = self.model.states(batch, [self.first], keys_and_values)
        return states[self.first][0]

    def _store_keys(self, key: str, keys_and_values: Any, recurs: bool) -> None:
        below = keys_and_values.layers[: self.first]
        keys = torch.stack([layer.keys for layer in below])
        values = torch.stack([layer.values for layer in below])
        self.cache.put("keys", key, {"keys": keys, "values": values}, recurs)

    @torch.no_grad()
    def _entering(self, sample: Sample) -> Tensor:
        """The state (T, D) that enters the first trained layer."""
        model = self.model
        cut = sample.cut
        if not cut:  # a text alone shares nothing with other samples
            return self._lower_layers(self._from_pixels(sample), None)

        clip_key, keys_key, text_key = self.keys(sample)
        clip = self.cache.get("clip", clip_key, model.device)
        text = self.cache.get("text", text_key, model.device)
        if clip and text:
            return torch.cat([clip["state"], text["state"]])

        if model.backbone.recurrent and sample.starts:  # its questions branch off a state that is not stored
            state = self._lower_layers(self._from_pixels(sample), None)
            clip = self.cache.put("clip", clip_key, {"state": state[:cut].clone()}, sample.recurs)
            text = self.cache.put("text", text_key, {"state": state[cut:].clone()}, sample.recurs)
            return torch.cat([clip["state"], text["state"]])

        # The text needs the clip's keys and values: stored ones, or else from a pass over the clip.
        keys_and_values = model.new_cache()
        if clip and (stored := self.cache.get("keys", keys_key, model.device)):
            for layer in range(self.first):
                keys_and_values.update(stored["keys"][layer], stored["values"][layer], layer)
        else:
            state = self._lower_layers(self._from_pixels(sample).head(cut), keys_and_values)
            # The keys are several times the size of the state, and a pack may be all that is ever asked of its clip.
            if (clip or sample.questions == 1) and not model.backbone.recurrent:
                self._store_keys(keys_key, keys_and_values, sample.recurs)
            if not clip:
                clip = self.cache.put("clip", clip_key, {"state": state}, sample.recurs)
        if not text:
            question = pad(model.backbone, model.stock, [sample]).tail(cut)
            state = self._lower_layers(question, keys_and_values)
            text = self.cache.put("text", text_key, {"state": state}, sample.recurs)
        return torch.cat([clip["state"], text["state"]])
