"""A stock VLM with its LoRA adapters and geometry fusion: loading, the forward pass and saving."""

import argparse
import copy
import inspect
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from topofuse.common import files, json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.tensors import check_tensors, read_tensors
from topofuse.fusion import Fusion, FusionConfig
from topofuse.geometry import GeometryEncoder
from topofuse.model import released
from topofuse.model.batch import Batch
from topofuse.model.cache import Store
from topofuse.model.checkpoint import ADAPTER_FILE, FUSION_FILE, MANIFEST, Source
from topofuse.model.features import Features
from topofuse.model.inputs import Objects, Sample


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


def settle_dtype(args: argparse.Namespace, device: torch.device) -> None:
    """Replace --dtype auto, so that a run records the dtype it really had."""
    if args.dtype == "auto":
        args.dtype = "bfloat16" if device.type == "cuda" else "float32"


class Vlm(nn.Module):
    """Everything starts frozen and in eval mode. A trainer unfreezes what it trains."""

    def __init__(self, source: Source, device: torch.device, dtype: str, store: Store | None = None) -> None:
        super().__init__()
        transformers.logging.disable_progress_bar()
        self.source, self.backbone = source, source.backbone
        self.device, self.dtype = device, getattr(torch, dtype)
        if released.settings(source.weights):
            self.stock: Any = released.load_stock(source.weights, device, self.dtype)
        else:
            self.stock = source.weights.load(transformers.AutoModelForImageTextToText, device, self.dtype)
        self.decoder: Any = self.stock.get_submodule(self.backbone.decoder_path)
        self.features = Features(self.backbone, self.stock, store or Store())
        self.lora: Any = None  # the PeftModel, which changes `stock` in place
        self.adapters: list[Path | None] = []  # the folder of each active adapter, oldest first; None for a new one
        self.fusion: Fusion | None = None
        self.geometry: GeometryEncoder | None = None
        self.decoder_trains = False
        self.zero_geometry = False  # a control: the mergers get zeros in place of the encoder's features

        for folder in source.adapters:
            self._load_adapter(folder)
        if source.geometry and source.fusion:
            fusion = self.add_fusion(source.geometry, source.fusion)
            if source.fusion_file:
                tensors = read_tensors(source.fusion_file)
                check_tensors(source.fusion_file, tensors, fusion.state_dict())
            else:
                tensors = released.fusion_state(source.weights, fusion)
            fusion.load_state_dict(tensors)
        self.requires_grad_(False).eval()

    # --- What can be trained ---

    def _merge_adapters(self) -> None:
        if self.lora is not None:
            self.lora.merge_and_unload()
        self.lora, self.adapters = None, []

    def _attach(self, config: Any, folder: Path | None) -> None:
        """Adapters stack, and only the newest trains. Folded into bf16 weights, much of an older one would be lost."""
        name, config.base_model_name_or_path = f"stage{len(self.adapters)}", None
        frozen = [parameter for parameter in self.parameters() if not parameter.requires_grad]
        if self.lora is None:
            self.lora = peft.get_peft_model(self.stock, config, name, autocast_adapter_dtype=False)
        else:
            self.lora.add_adapter(name, config, autocast_adapter_dtype=False)
        self.lora.base_model.set_adapter(list(self.lora.peft_config))
        for parameter in frozen:
            parameter.requires_grad_(False)
        self.adapters.append(folder)

    def _load_adapter(self, folder: Path) -> None:
        json_files.read_json(folder / "adapter_config.json")  # or peft would look for it on the hub
        config, tensors = peft.LoraConfig.from_pretrained(str(folder)), read_tensors(folder / ADAPTER_FILE)
        config.lora_dropout = 0.0
        self._attach(config, folder)
        check_tensors(folder / ADAPTER_FILE, tensors, self._newest_adapter())  # peft would only warn
        peft.set_peft_model_state_dict(self.lora, tensors, [*self.lora.peft_config][-1])

    def _newest_adapter(self) -> dict[str, Tensor]:
        return peft.get_peft_model_state_dict(
            self.lora, None, [*self.lora.peft_config][-1], save_embedding_layers=False
        )

    def add_lora(self, layers: Sequence[int], rank: int, alpha: float, dropout: float) -> list[str]:
        """Trainable adapters on the attention projections of these layers. Returns the adapted modules."""
        self.backbone.check_layers("--lora-layers", layers)
        prefix = f"{self.backbone.decoder_path}.layers"
        targets = [f"{prefix}.{layer}.{name}" for layer in layers for name in self.backbone.lora_targets(layer)]
        if absent := set(targets) - dict(self.stock.named_modules()).keys():  # peft would skip them in silence
            raise UserError(f"LoRA targets that match nothing in this model: {', '.join(sorted(absent))}")
        self._attach(peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets), None)
        return targets

    def unfreeze_decoder(self) -> None:
        """The layers, embeddings and output head. The vision tower and its projector stay frozen."""
        self._merge_adapters()
        self.decoder.requires_grad_(True)
        self.stock.lm_head.requires_grad_(True)
        self.decoder_trains = True

    def add_fusion(self, geometry: GeometryEncoder, config: FusionConfig) -> Fusion:
        geometry.load(self.device, self.dtype, max(layer for layer, _ in config.pairs))
        self.geometry = geometry
        self.fusion = Fusion(config, geometry.width, self.backbone.width).to(self.device, self.dtype)
        return self.fusion

    def start_training(self, activation_checkpointing: bool | None) -> list[nn.Parameter]:
        """Turn dropout on in the decoder, and return the parameters that train."""
        if activation_checkpointing is None:
            activation_checkpointing = self.decoder_trains and self.device.type == "cuda"
        if activation_checkpointing:
            renamed = hasattr(self.decoder, "activation_checkpointing_enable")  # after transformers 5.17
            enable = getattr(self.decoder, f"{'activation' if renamed else 'gradient'}_checkpointing_enable")
            enable({"use_reentrant": False})
            self.decoder.disable_input_require_grads()  # or the backward pass would run through frozen layers too
            for _, layer in self.fusion.config.pairs if self.fusion and not renamed else []:
                # These versions replay a layer's hooks with it, by which time the fusion's are gone.
                self.decoder.layers[max(layer, 0)].gradient_checkpointing = False
        self.decoder.train()
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    # --- Running ---

    def collate(self, samples: Sequence[Sample], pad_left: bool = False) -> Batch:
        """`pad`, and the frozen encoders' features of the frames."""
        batch = self.pad(samples, pad_left)
        batch.vision = torch.cat([batch.vision, *(self.features.vision(sample) for sample in samples if sample.frames)])
        if self.fusion and self.geometry:
            batch.geometry = [self.features.geometry(sample, self.geometry, self.fusion.config) for sample in samples]
            for patches in batch.geometry if self.zero_geometry else []:
                patches.tokens = [torch.zeros_like(tokens) for tokens in patches.tokens]
        return batch

    def pad(self, batch: Sequence[Sample], pad_left: bool = False) -> Batch:
        """The samples' tokens and objects on the device."""
        length = max(len(sample.ids) for sample in batch)

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, non_blocking=True)

        def padded(rows: Sequence[Tensor]) -> Tensor:  # each (..., T) -> (..., B, T)
            gaps = [length - row.shape[-1] for row in rows]
            return torch.stack(
                [F.pad(row, (gap, 0) if pad_left else (0, gap)) for row, gap in zip(rows, gaps, strict=True)], -2
            )

        ids, answer, visual = (padded([getattr(s, name) for s in batch]) for name in ("ids", "answer", "visual"))
        answers = answer.flatten().nonzero()[:, 0]
        mask = moved(padded([torch.ones_like(sample.answer) for sample in batch])) if pad_left else None
        # On the right, positions run on through the padding: transformers takes a restart for a packed sample.
        rows = [sample.ids for sample in batch] if pad_left else ids
        positions = padded(
            [self.backbone.positions(self.stock, row, s.layout) for row, s in zip(rows, batch, strict=True)]
        )
        if any(sample.starts for sample in batch):
            # Each question takes the positions that it would have alone, and sees the shared tokens and itself.
            shifts = [torch.tensor([0, *(start - s.starts[0] for start in s.starts)])[s.segments] for s in batch]
            positions = positions - padded(shifts)
            segment = moved(padded([sample.segments for sample in batch]))[:, None, None]  # (B, 1, 1, T)
            mask = ((segment == 0) | (segment == segment.mT)).tril()

        n = max([len(sample.objects.valid) for sample in batch if sample.objects], default=1)
        weights, coords = torch.zeros(len(batch), n, ids.shape[1]), torch.zeros(len(batch), n, 3)
        valid = torch.zeros(len(batch), n, dtype=torch.bool)
        for b, sample in enumerate(batch):
            if scene := sample.objects:
                n, used = scene.weights.shape
                weights[b, :n, :used], coords[b, :n], valid[b, :n] = scene.weights, scene.coords, scene.valid

        return Batch(
            moved(ids), moved(positions), moved(visual), moved(answers - 1), moved(ids.flatten()[answers]),
            Objects(moved(weights), moved(coords), moved(valid)), moved(torch.tensor([s.questions for s in batch])),
            mask, torch.empty(0, self.backbone.width, device=self.device, dtype=self.dtype),
        )  # fmt: skip

    def new_cache(self) -> Any:
        return transformers.DynamicCache(config=self.decoder.config)

    def decode(self, embeddings: Tensor, positions: Tensor, cache: Any, mask: Tensor | None) -> Tensor:
        """The bare decoder: no fusion, nothing captured."""
        # The argument was renamed after transformers 5.17.
        name = "cache" if "cache" in inspect.signature(self.decoder.forward).parameters else "past_key_values"
        options = {name: cache, "use_cache": cache is not None, "attention_mask": mask}
        return self.decoder(inputs_embeds=embeddings, position_ids=positions, **options).last_hidden_state

    def states(self, batch: Batch, layers: Sequence[int] = (), cache: Any = None) -> tuple[Tensor, dict[int, Tensor]]:
        """The final hidden state (B, T, D), and the output of each of `layers`: after fusion, before the final norm."""
        first, hidden = batch.start or (
            0,
            self.backbone.embed(self.stock, batch.ids).masked_scatter(batch.visual[..., None], batch.vision),
        )
        captured: dict[int, Tensor] = {}

        def keep(layer: int, _: nn.Module, inputs: object, output: Tensor) -> None:
            captured[layer] = output

        with ExitStack() as hooks:
            hooks.enter_context(passed_through(self.decoder.layers, range(first)))
            if self.fusion and batch.geometry:
                hooks.enter_context(self.fusion.injected(self.decoder.layers, batch.geometry, batch.visual))
            for layer in layers:
                hooks.enter_context(self.decoder.layers[layer].register_forward_hook(partial(keep, layer)))
            return self.decode(hidden, batch.positions, cache, batch.mask), captured

    def forward(self, batch: Batch, layers: Sequence[int] = ()) -> tuple[Tensor, dict[int, Tensor]]:
        """Float32 logits (M, V) for `batch.targets` and nowhere else, and the output (B, T, D) of each of `layers`."""
        hidden, captured = self.states(batch, layers)
        return self.stock.lm_head(hidden.flatten(0, 1).index_select(0, batch.predictors)).float(), captured

    @torch.no_grad()
    def pool_objects(self, sample: Sample, layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """In one pass, a scene's object vectors (layers, n, D) and which are valid (n,), on the CPU."""
        batch = self.collate([sample])
        states = self.states(batch, layers)[1]
        pooled = torch.cat([batch.objects.weights @ states[layer].float() for layer in layers])
        return pooled.cpu(), batch.objects.valid[0].cpu()

    # --- Saving ---

    def save(self, folder: Path, flags: Json) -> None:
        """Write a folder that `--model` opens. It holds everything tuned, in this run or in those before it."""
        folder.mkdir(parents=True)
        source, adapters = self.source, []
        if self.decoder_trains:
            self.stock.save_pretrained(folder)
            self.backbone.processor.save_pretrained(folder)
            weights = {"paths": ["."]}
        else:
            if source.tuned_weights:
                _inherit(source.weights.folder, folder / "inherited/weights", "*")
            weights = {"paths": ["inherited/weights"]} if source.tuned_weights else source.weights.reference(folder)
            for index, older in enumerate(filter(None, self.adapters)):
                adapters.append(f"inherited/adapter-{index}")
                _inherit(older, folder / adapters[-1], "adapter_*")
        if None in self.adapters:
            adapters.append(".")
            config = copy.copy([*self.lora.peft_config.values()][-1])
            config.target_modules = sorted(config.target_modules)  # a set, whose order differs between processes
            config.base_model_name_or_path = source.weights.hub_id or str(source.weights.folder.resolve())
            mapping = {"base_model_class": type(self.stock).__name__, "parent_library": type(self.stock).__module__}
            config.save_pretrained(str(folder), auto_mapping_dict=mapping)
            save_file({key: value.clone() for key, value in self._newest_adapter().items()}, folder / ADAPTER_FILE)
        fusion = None
        if self.fusion and self.geometry:
            save_file({key: value.clone() for key, value in self.fusion.state_dict().items()}, folder / FUSION_FILE)
            fusion = {"geometry": self.geometry.weights.reference(folder), **asdict(self.fusion.config)}
        manifest = {
            "format": files.FORMAT, "versions": files.versions(), "weights": weights, "origin": source.origin,
            "tuned_weights": self.decoder_trains or source.tuned_weights, "adapters": adapters, "fusion": fusion,
            "resize": self.backbone.resize.rule, "clips_as": self.backbone.clips_as, "flags": flags,
        }  # fmt: skip
        files.write_json(folder / MANIFEST, manifest)

    def save_merged(self, folder: Path) -> None:
        """A stock checkpoint with every adapter folded in, which needs neither topofuse nor peft."""
        self._merge_adapters()
        with files.atomic(folder) as scratch:
            self.stock.save_pretrained(scratch)
            self.backbone.processor.save_pretrained(scratch)


def _inherit(older: Path, target: Path, pattern: str) -> None:
    """Bring files of an earlier run along, as hard links where the file system allows."""
    target.mkdir(parents=True)
    for path in older.glob(pattern):
        if path.is_file() and path.name not in (MANIFEST, FUSION_FILE):
            try:
                os.link(path.resolve(), target / path.name)
            except OSError:
                shutil.copyfile(path, target / path.name)
