"""A stock VLM with its LoRA adapters and geometry fusion: what trains, and the forward pass.

checkpoint.py, beside this file, opens and saves one.

Axes: B samples, T tokens, M answer tokens, D the decoder's width, V the vocabulary.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import transformers
from torch import Tensor, nn

from topofuse.cache.features import Features
from topofuse.cache.store import TensorCache
from topofuse.common.errors import UserError
from topofuse.fusion import Fusion, FusionConfig, Patches
from topofuse.geometry import Depth, Encoder
from topofuse.kernels.scatter_add import masked_scatter_add
from topofuse.model import heads
from topofuse.model.batch import Batch, pad
from topofuse.model.inputs import Sample
from topofuse.model.lora import Adapters
from topofuse.model.spec import ModelSpec


class _PassThrough(nn.Module):
    def forward(self, hidden: Tensor, **_: object) -> Tensor:
        return hidden


@contextmanager
def passed_through(layers: nn.ModuleList, skipped: range) -> Iterator[None]:
    """Inside this block these layers do nothing. Slicing the list would not do: Qwen3.5 picks masks by index."""
    kept = {index: layers[index] for index in skipped}
    try:
        for index in skipped:
            layers[index] = _PassThrough()
        yield
    finally:
        for index, layer in kept.items():
            layers[index] = layer


def _recomputed(forward: Callable[..., Tensor], *inputs: Tensor, **options: object) -> Tensor:
    """Activation checkpointing: a layer keeps only its input, and runs again in the backward pass.

    This wraps `forward`, so hooks stay outside it and run once. Some versions of transformers' own replay them.
    """
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return torch.utils.checkpoint.checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


class Vlm(nn.Module):
    """Everything starts frozen and in eval mode. A trainer adds or unfreezes what it trains.

    A module that is set as an attribute, as in `model.head = nn.Linear(...)`, trains and is saved with the rest.
    """

    def __init__(self, spec: ModelSpec, stock: Any, cache: TensorCache | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = spec.backbone
        self.stock = stock
        self.decoder: Any = stock.get_submodule(self.backbone.decoder_path)
        self.device: torch.device = stock.device
        self.dtype: torch.dtype = stock.dtype
        self.features = Features(self.backbone, stock, cache or TensorCache())
        self.adapters = Adapters(stock)
        self.fusion: Fusion | None = None
        self.geometry: Encoder | None = None
        self.teacher: Encoder | None = None  # an encoder that only a loss reads, and that is not saved
        self.stored_heads: dict[str, Tensor] = {}  # what earlier runs attached
        self.pretrained: dict[str, nn.Parameter] = dict(stock.named_parameters())
        self.decoder_trains = False
        self.zero_geometry = False  # a control: the mergers get zeros in place of the encoder's features

    # --- What trains ---

    def add_lora(self, layers: Sequence[int], rank: int, alpha: float, dropout: float) -> list[str]:
        """Trainable adapters on the attention projections of these layers. Returns the adapted modules."""
        self.backbone.check_layers("--lora-layers", layers)
        targets = []
        for layer in layers:
            prefix = f"{self.backbone.decoder_path}.layers.{layer}"
            targets += [f"{prefix}.{name}" for name in self.backbone.lora_targets(layer)]
        self.adapters.add(targets, rank, alpha, dropout)
        return targets

    def unfreeze_decoder(self) -> None:
        """Train the layers, embeddings and output head. The vision tower and its projector stay frozen."""
        self.adapters.merge()
        self.decoder.requires_grad_(True)
        self.stock.lm_head.requires_grad_(True)
        self.decoder_trains = True

    def add_fusion(self, geometry: Encoder, config: FusionConfig) -> Fusion:
        """Load the encoder, and add mergers that start at zero."""
        geometry.load(self.device, self.dtype, last_layer=max(layer for layer, _ in config.pairs))
        self.geometry = geometry
        self.backbone.needs_depth = isinstance(geometry, Depth)
        self.fusion = Fusion(config, geometry.width, self.backbone.width).to(self.device, self.dtype)
        return self.fusion

    def add_teacher(self, encoder: Encoder) -> None:
        encoder.load(self.device, self.dtype, last_layer=encoder.depth - 1)
        self.teacher = encoder

    def _check_encoders_frozen(self) -> None:
        encoders = self.backbone.towers(self.stock)
        if self.geometry:
            encoders.append(self.geometry.model)
        if any(parameter.requires_grad for encoder in encoders for parameter in encoder.parameters()):
            raise UserError(
                "the vision tower, its projector and the geometry encoder cannot train: their features are computed "
                "without gradients, and cached. Leave them frozen"
            )

    def check_trainable(self) -> None:
        """Refuse an unfrozen parameter that would get no gradient, or that a checkpoint would leave out."""
        self._check_encoders_frozen()
        unfrozen = [name for name, parameter in self.pretrained.items() if parameter.requires_grad]
        if unfrozen and not self.decoder_trains:
            raise UserError(
                f"{unfrozen[0]} is unfrozen, and only adapters would be saved. Call model.unfreeze_decoder() in place "
                "of model.add_lora(), and then freeze what should not train"
            )

    def start_training(self, activation_checkpointing: bool | None) -> list[nn.Parameter]:
        """Turn dropout on in the decoder, and return the parameters that train."""
        self.check_trainable()
        heads.restore(self, self.stored_heads)
        if activation_checkpointing is None:
            activation_checkpointing = self.device.type != "cpu"
        if activation_checkpointing:
            for layer in self.decoder.layers:
                layer.forward = partial(_recomputed, layer.forward)
        self.decoder.train()
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    # --- The forward pass ---

    def collate(self, samples: Sequence[Sample], pad_left: bool = False) -> Batch:
        """A batch on the device, with the frozen encoders' features of its frames."""
        return self._with_features(pad(self.backbone, self.stock, samples, pad_left))

    def geometry_of(self, samples: Sequence[Sample]) -> list[Patches]:
        """What the mergers get for each sample, if there are mergers."""
        if not (self.fusion and self.geometry):
            return []
        geometry = [self.features.geometry(sample, self.geometry, self.fusion.config) for sample in samples]
        if self.zero_geometry:
            for patches in geometry:
                patches.tokens = [torch.zeros_like(tokens) for tokens in patches.tokens]
        return geometry

    def _with_features(self, batch: Batch) -> Batch:
        vision = [self.features.vision(sample) for sample in batch.samples if sample.frames]
        geometry = self.geometry_of(batch.samples)
        return replace(batch, vision=torch.cat(vision or [batch.vision]), geometry=geometry, start=None)

    def teacher_tokens(self, sample: Sample) -> Tensor:
        """The teacher's last layer, as the mean of each visual token's window of patches: (N, C)."""
        assert self.teacher is not None
        config = FusionConfig.last_layer_of(self.teacher.depth)
        patches = self.features.geometry(sample, self.teacher, config)
        grid = patches.tokens[0][:, patches.skip :].unflatten(1, patches.grid)  # (S, h, w, C)
        pooled = F.avg_pool2d(grid.permute(0, 3, 1, 2).float(), config.merge)  # (S, C, rows, columns)
        return pooled.permute(0, 2, 3, 1).flatten(0, 2)

    def new_cache(self) -> Any:
        """An empty cache of keys and values."""
        return transformers.DynamicCache(config=self.decoder.config)

    def decode(self, embeddings: Tensor, positions: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
        """The bare decoder: no fusion, nothing captured."""
        # The argument was renamed after transformers 5.17.
        name = "cache" if "cache" in inspect.signature(self.decoder.forward).parameters else "past_key_values"
        options = {name: cache, "use_cache": cache is not None, "attention_mask": mask}
        return self.decoder(inputs_embeds=embeddings, position_ids=positions, **options).last_hidden_state

    def states(self, batch: Batch, layers: Sequence[int] = (), cache: Any = None) -> tuple[Tensor, dict[int, Tensor]]:
        """The final hidden state (B, T, D), and the output of each of `layers`: after fusion, before the final norm."""
        if torch.is_grad_enabled():
            self._check_encoders_frozen()
        if batch.start and any(layer % self.backbone.depth < batch.start[0] - 1 for layer in layers):
            batch = self._with_features(batch)  # the cache would skip a layer that is asked for

        vision, *deep_levels = batch.vision.split(self.backbone.width, 1)  # each (N, D)
        if batch.start:
            first, hidden = batch.start
        else:
            first = 0
            embeddings = self.backbone.embed(self.stock, batch.ids)
            hidden = embeddings.masked_scatter(batch.visual[..., None], vision)

        captured: dict[int, Tensor] = {}

        def keep(layer: int, _: nn.Module, inputs: object, output: Tensor) -> None:
            captured[layer] = output

        def add(features: Tensor, _: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return masked_scatter_add(output, features, batch.visual)

        with ExitStack() as hooks:
            hooks.enter_context(passed_through(self.decoder.layers, range(first)))
            # The bare decoder would leave DeepStack out. Hooks add it, so that what is captured includes it.
            for layer, features in zip(self.decoder.layers, deep_levels, strict=False):
                if not isinstance(layer, _PassThrough):
                    hooks.enter_context(layer.register_forward_hook(partial(add, features)))
            if self.fusion and batch.geometry:
                hooks.enter_context(self.fusion.injected(self.decoder.layers, batch.geometry, batch.visual))
            for index in layers:
                hooks.enter_context(self.decoder.layers[index].register_forward_hook(partial(keep, index)))
            return self.decode(hidden, batch.positions, cache, batch.mask), captured

    def forward(self, batch: Batch, layers: Sequence[int] = ()) -> tuple[Tensor, dict[int, Tensor]]:
        """Float32 logits (M, V) for `batch.targets` and nowhere else, and the output (B, T, D) of each of `layers`."""
        hidden, captured = self.states(batch, layers)
        predicting = hidden.flatten(0, 1).index_select(0, batch.predictors)  # (M, D)
        return self.stock.lm_head(predicting).float(), captured
