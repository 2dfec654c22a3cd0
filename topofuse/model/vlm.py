"""A stock VLM with its LoRA adapters and geometry fusion: what trains, and the forward pass.

checkpoint.py, beside this file, opens and saves one.

Axes: B samples, T tokens, M answer tokens, D the decoder's width, V the vocabulary.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from topofuse.backbones.linear_attention import Packs, hand_packs
from topofuse.cache.features import Features
from topofuse.cache.store import TensorCache
from topofuse.common import code, ranks
from topofuse.common.errors import UserError
from topofuse.fusion import Fusion, Geometry, Patches, patch_grid
from topofuse.geometry import Encoder
from topofuse.kernels.scatter_add import masked_scatter_add
from topofuse.model import same_code
from topofuse.model.batch import Batch, pad
from topofuse.model.inputs import Sample
from topofuse.model.lora import Adapters
from topofuse.model.recomputing import GpuMemory, Recomputing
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


@contextmanager
def deep_stacked(layers: nn.ModuleList, levels: Sequence[Tensor], visual: Tensor) -> Iterator[None]:
    """Inside this block each level (N, D) of DeepStack is added after its layer, which the bare decoder would not do.

    Hooks add it, so that the operator, and whatever is captured, sees it.
    """

    def add(features: Tensor, _: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return masked_scatter_add(output, features, visual)

    with ExitStack() as hooks:
        for layer, features in zip(layers, levels, strict=False):
            if not isinstance(layer, _PassThrough):
                hooks.enter_context(layer.register_forward_hook(partial(add, features)))
        yield


def geometry_for(
    samples: Sequence[Sample], features: Features, encoder: Encoder, layers: Sequence[int], control: str
) -> Geometry:
    """The encoder's layers for each sample. A control never gets a scene's own: lacking another, it gets zeros."""
    geometry: Geometry = {layer: [] for layer in layers}
    for sample in samples:
        is_blind = control == "zero" or (control == "other" and not sample.geometry_frames)
        for layer, tokens in features.geometry(sample, encoder, layers).items():
            tokens = torch.zeros_like(tokens) if is_blind else tokens
            geometry[layer].append(Patches(tokens, patch_grid(sample.layout.grid), encoder.skip))
    return geometry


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
        self.operator: same_code.Operator | None = None  # what a checkpoint records of it
        self.geometry: Encoder | None = None
        self.geometry_layers: list[int] = []  # those of its layers that are read
        self.stored_heads: dict[str, Tensor] = {}  # what earlier runs attached
        self.pretrained: dict[str, nn.Parameter] = dict(stock.named_parameters())
        self.decoder_trains = False
        self.recomputing = Recomputing()
        self.audits = False  # whether to check that nothing takes part in a pass which opening would drop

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

    def add_encoder(self, encoder: Encoder, layers: Sequence[int]) -> None:
        """Load a frozen encoder, whose `layers` `geometry_of` then gives. It is saved only along with an operator."""
        if self.fusion:
            raise UserError("a model takes one geometry encoder, and this one is fused already")
        encoder.load(self.device, self.dtype, last_layer=max(layers))
        self.backbone.has_encoder = True
        self.geometry = encoder
        self.geometry_layers = list(layers)

    def add_fusion(self, encoder: Encoder, fusion: Fusion) -> Fusion:
        """Add an operator, which trains. A model that is fused already goes on training the one that it has."""
        operator = same_code.Operator.of(fusion, encoder, self.backbone.width)
        if self.operator is None:
            self._attach(encoder, fusion, operator)
            return fusion

        # Training its old operator in silence would drop the script's, unless --code has asked for just that.
        assert self.fusion
        record = self.operator.record
        difference = operator.differences(record)
        if difference and not (difference == same_code.OTHER_CODE and code.is_from_file(self.operator.cls)):
            problem = f"--model is fused by the operator {record['class']} of {record['file']}, and {difference}"
            advice = "give that file as --code to keep it" if difference == same_code.OTHER_CODE else "give the same"
            raise UserError(f"{problem}; {advice}, or start from a model that is not fused")
        return self.fusion.requires_grad_(True)

    def restore_fusion(self) -> Fusion:
        """The operator and the encoder that the spec names. The operator's trained weights are still to be loaded."""
        spec = self.spec
        assert spec.fusion and spec.geometry
        fusion = spec.fusion.build(spec.geometry.width, self.backbone.width)
        self._attach(spec.geometry, fusion, spec.fusion)
        same_code.check_encoder(spec.geometry, self.geometry_layers, spec.encoder_trial, "the model")
        return fusion

    def _attach(self, encoder: Encoder, fusion: Fusion, operator: same_code.Operator) -> None:
        self.add_encoder(encoder, fusion.geometry_layers)
        self.backbone.needs_depth = encoder.needs_depth
        self.fusion = fusion.to(self.device, self.dtype)
        self.operator = operator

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
        """Turn dropout on in the decoder, and return the parameters that train. None checkpoints only where needed."""
        self.check_trainable()
        self.restore_heads(self.stored_heads)
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if activation_checkpointing:
            self.recomputing.wrap(self.decoder.layers)
        elif activation_checkpointing is None and self.device.type == "cuda":
            # A gradient has a float32 copy. ZeRO-2 keeps only this rank's part, and sends the largest whole.
            sizes = [(parameter.itemsize + 4) * parameter.numel() for parameter in trained]
            reserved = sum(sizes) // ranks.WORLD + 2 * max(sizes, default=0)
            self.recomputing = Recomputing(GpuMemory(self.device), reserved)
            self.recomputing.wrap(self.decoder.layers)
        self.decoder.train()
        if self.fusion:
            self.fusion.train(any(parameter.requires_grad for parameter in self.fusion.parameters()))
        return trained

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside this block nothing has dropout."""
        training = [module for module in self.modules() if module.training]
        self.eval()
        try:
            yield
        finally:
            for module in training:
                module.training = True

    # --- Heads: whatever a trainer attaches ---

    def head_tensors(self) -> dict[str, Tensor]:
        """Their parameters and buffers, by their names in the state dict."""
        pretrained = {id(parameter) for parameter in self.pretrained.values()}
        found = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            owner = name.partition(".")[0]
            if owner in ("decoder", "fusion") or id(tensor) in pretrained:  # the decoder is a part of `stock` too
                continue
            if owner == "stock" and (".lora_" in name or not isinstance(tensor, nn.Parameter)):
                continue
            found[name] = tensor
        return found

    @torch.no_grad()
    def restore_heads(self, stored: dict[str, Tensor]) -> None:
        """Give each head the stored values of its name, if there are any."""
        for name, tensor in self.head_tensors().items():
            if name not in stored:
                continue
            if stored[name].shape != tensor.shape:
                raise UserError(
                    f"the head's {name} is {tuple(tensor.shape)}, and the stored one is {tuple(stored[name].shape)}; "
                    "give the new head another name"
                )
            tensor.copy_(stored[name])

    def _check_heads_stay_outside(self, logits: Tensor) -> None:
        """A head is saved, and an opened model does not run it. So it may feed a loss, and not the decoder."""
        heads = {id(tensor): name for name, tensor in self.head_tensors().items()}
        same_code.check_parameters(logits, set(map(id, self.parameters())) - heads.keys(), heads)

    # --- The forward pass ---

    def collate(self, samples: Sequence[Sample], pad_left: bool = False) -> Batch:
        """A batch on the device, with the frozen encoders' features of its frames."""
        if any(sample.stock_text for sample in samples):
            raise UserError("--resize stock gives only replies and logits, since tiles form no one grid; use native")
        return self._with_features(pad(self.backbone, self.stock, samples, pad_left))

    def geometry_of(self, samples: Sequence[Sample]) -> Geometry:
        assert self.geometry
        return geometry_for(samples, self.features, self.geometry, self.geometry_layers, self.spec.geometry_control)

    def _with_features(self, batch: Batch) -> Batch:
        vision = [self.features.vision(sample) for sample in batch.samples if sample.frames]
        geometry = self.geometry_of(batch.samples) if self.fusion else {}
        return replace(batch, vision=torch.cat(vision or [batch.vision]), geometry=geometry, start=None)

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
        if self.audits and torch.is_grad_enabled():
            same_code.watch_hooks(self.stock)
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

        with ExitStack() as hooks:
            hooks.enter_context(passed_through(self.decoder.layers, range(first)))
            hooks.enter_context(deep_stacked(self.decoder.layers, deep_levels, batch.visual))
            if self.fusion and batch.geometry:
                hooks.enter_context(self.fusion.injected(self.decoder.layers, batch.geometry, batch.visual))
            if self.backbone.recurrent and batch.mask is not None and batch.mask.ndim == 4:
                packs = Packs([(*sample.starts, len(sample.ids)) for sample in batch.samples])
                for layer in self.decoder.layers:
                    hooks.enter_context(layer.register_forward_pre_hook(partial(hand_packs, packs), with_kwargs=True))
            for index in layers:
                hooks.enter_context(self.decoder.layers[index].register_forward_hook(partial(keep, index)))
            hidden = self.decode(hidden, batch.positions, cache, batch.mask)
        return hidden, captured

    def forward(self, batch: Batch, layers: Sequence[int] = ()) -> tuple[Tensor, dict[int, Tensor]]:
        """Float32 logits (M, V) for `batch.targets` and nowhere else, and the output (B, T, D) of each of `layers`."""
        self.recomputing.logits = len(batch.targets) * self.backbone.config.text_config.vocab_size
        hidden, captured = self.states(batch, layers)
        predicting = hidden.flatten(0, 1).index_select(0, batch.predictors)  # (M, D)
        logits = self.stock.lm_head(predicting).float()
        if self.audits and torch.is_grad_enabled():
            self._check_heads_stay_outside(logits)
        return logits, captured
