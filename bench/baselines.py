"""The plain path, as a competent user of transformers would write it: the stock processor, the stock model's forward
and `generate`, and eager PyTorch. It has the same dtype and SDPA, and forms logits only for the answer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

from topofuse.backbones.base import Backbone
from topofuse.fusion import patch_grid
from topofuse.geometry import stretched
from topofuse.media.pixels import Resized
from topofuse.model.inputs import Sample
from topofuse.model.vlm import Vlm

# By `model_type`, the processor's option that keeps an image in one piece.
NO_TILING = {
    "idefics3": {"do_image_splitting": False},
    "smolvlm": {"do_image_splitting": False},
    "internvl": {"crop_to_patches": False},
}


def restore_stock_layers(model: Vlm) -> None:
    """topofuse replaces the forward pass of some attention and linear layers. A baseline runs the stock ones."""
    if model.decoder.config._attn_implementation == "products":
        model.stock.set_attn_implementation("sdpa")
    for network in (model.stock, *([model.geometry.model] if model.geometry else [])):
        for name, module in network.named_modules():
            if name.endswith((".linear_attn", ".attn")) or isinstance(module, nn.Linear):
                vars(module).pop("forward", None)


def never_stopping(model: Vlm) -> list[Tensor]:
    """Leave the model only plain text to choose from. The returned list gets the logits (B, V) of each new token."""
    tokenizer = model.backbone.tokenizer
    bias = torch.zeros(model.stock.lm_head.out_features, device=model.device, dtype=model.dtype)
    bias[len(tokenizer) :] = -torch.inf
    bias[list(tokenizer.get_added_vocab().values())] = -torch.inf
    calls: list[Tensor] = []

    def steer(_: nn.Module, inputs: object, logits: Tensor) -> Tensor:
        calls.append(logits[:, -1])
        return logits + bias

    model.stock.lm_head.register_forward_hook(steer)
    return calls


def for_encoder(model: Vlm, frames: list[Image]) -> list[Image]:
    """The frames, resized ahead for the geometry encoder if the model has one."""
    if not (model.geometry and model.fusion):
        return frames
    patches = patch_grid(model.backbone.layout(frames[0].size, len(frames), False).grid)
    return Resized(frames, [stretched(frames, patches, model.geometry.patch, 1.0)])


def stock_inputs(backbone: Backbone, images: Sequence[Image], question: str) -> Any:
    """The processor's output for a question, with tiling off and the right video settings."""
    processor = backbone.processor
    family = backbone.config.model_type
    video = backbone.clips_as == "video"
    messages = []
    if backbone.system:
        messages.append({"role": "system", "content": [{"type": "text", "text": backbone.system}]})
    media = [{"type": "video"}] if video else [{"type": "image"}] * len(images)
    messages.append({"role": "user", "content": [*media, {"type": "text", "text": question}]})
    thinking = {"enable_thinking": False} if family == "qwen3_5" else {}
    text = processor.apply_chat_template(messages, add_generation_prompt=True, **thinking)
    if not video:
        return processor(text=text, images=[images], return_tensors="pt", **NO_TILING.get(family, {}))

    options: dict[str, object] = {"do_sample_frames": False}
    if family.startswith("qwen") or family == "smolvlm":
        options["video_metadata"] = [dict(fps=2, total_num_frames=len(images), frames_indices=list(range(len(images))))]
    else:
        stills = processor.image_processor
        options |= {"size": dict(stills.size), "image_mean": stills.image_mean, "image_std": stills.image_std}
    return processor(text=text, videos=[images], return_tensors="pt", **options)


def with_answer(inputs: Any, sample: Sample) -> Any:
    answer = sample.ids[None, sample.answer]
    for name, tail in (("input_ids", answer), ("attention_mask", answer * 0 + 1), ("mm_token_type_ids", answer * 0)):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], tail], 1)
    return inputs


def window_merge(tokens: Tensor, weight: Tensor, grid: tuple[int, int], skip: int) -> Tensor:
    x = F.rms_norm(tokens[:, skip:], weight.shape, weight, 1e-6)
    x = x.reshape(len(x), grid[0] // 2, 2, grid[1] // 2, 2, -1).transpose(2, 3)
    return x.reshape(-1, 4 * len(weight))


def scatter_add(hidden: Tensor, geometry: Tensor, mask: Tensor) -> Tensor:
    return hidden + torch.zeros_like(hidden).masked_scatter(mask[..., None], geometry)


def dirichlet_ratio(hidden: Tensor, weights: Tensor, coords: Tensor, basis: Tensor | None) -> Tensor:
    """Of one scene's valid objects: (T, D), (n, T), (n, 3), (D, k)."""
    z = weights @ hidden.float()
    z = z if basis is None else z - z @ basis @ basis.T
    i, j = torch.triu_indices(len(z), len(z), 1, device=z.device)
    distance, apart = (coords[i] - coords[j]).norm(dim=1), (z[i] - z[j]).square().sum(1)
    tau = distance.sort().values[(len(i) - 1) // 2 : len(i) // 2 + 1].mean() / 2
    return (torch.exp(-0.5 * (distance / tau) ** 2) * apart).sum() / apart.sum()


@contextmanager
def fused(model: Vlm, clips: Sequence[Sequence[Image]], ids: Tensor) -> Iterator[None]:
    """Run the geometry encoder on each row's frames, if there is one, and add the mergers' output in the prefill."""

    def add(rows: Tensor, visual: Tensor, _: nn.Module, inputs: object, hidden: Tensor) -> Tensor:
        return scatter_add(hidden, rows, visual) if hidden.shape[1] > 1 else hidden

    with ExitStack() as hooks:
        if model.fusion and model.geometry:
            pairs = model.fusion.pairs
            layouts = [model.backbone.layout(frames[0].size, len(frames), False) for frames in clips]
            grids = [patch_grid(layout.grid) for layout in layouts]
            layers = [layer for layer, _ in pairs]
            features = [model.geometry(frames, grid, layers) for frames, grid in zip(clips, grids, strict=True)]
            visual = model.backbone.visual(ids, layouts[0])

            for index, merger in enumerate(cast(Any, model.fusion).mergers):
                by_clip = zip(features, grids, strict=True)
                windows = [window_merge(each[index], merger.norm, grid, model.geometry.skip) for each, grid in by_clip]
                rows = merger.down(F.gelu(merger.up(torch.cat(windows))))
                layer = model.decoder.layers[pairs[index][1]]
                hooks.enter_context(layer.register_forward_hook(partial(add, rows, visual)))
        yield


def reply(model: Vlm, frames: Sequence[Image], inputs: Any, tokens: int) -> str:
    inputs = inputs.to(model.device)
    with torch.no_grad(), fused(model, [frames], inputs["input_ids"]):
        ids = model.stock.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    return model.backbone.tokenizer.decode(ids[0, -tokens:]).strip()


def losses(model: Vlm, sample: Sample, inputs: Any, layers: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """The summed cross-entropy of the answer, and the mean ratio over `layers` if the scene has one."""
    inputs, count, states = inputs.to(model.device), int(sample.answer.sum()), []
    with fused(model, [sample.frames], inputs["input_ids"]), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(model.decoder.layers[layer].register_forward_hook(lambda *call: states.append(call[2])))
        logits = model.stock(**inputs, use_cache=False, logits_to_keep=count + 1).logits[0, :-1]
    cross_entropy = F.cross_entropy(logits.float(), inputs["input_ids"][0, -count:], reduction="sum")
    if not layers or not (scene := sample.objects) or scene.valid.sum() < 3:
        return cross_entropy, None
    weights, coords = scene.weights[scene.valid].to(model.device), scene.coords[scene.valid].to(model.device)
    return cross_entropy, torch.stack([dirichlet_ratio(state[0], weights, coords, None) for state in states]).mean()
