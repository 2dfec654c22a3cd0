"""A model is never run with other code than it was trained with.

A checkpoint holds no code. It records what its operator, and an encoder of the user's own, give in a trial on a fixed
input, and a class opens the checkpoint only if it gives the same. So comments may change, and results may not.
Training refuses whatever opening would not bring back.

Axes: B samples, T tokens, N visual tokens, D the decoder's width.
"""

import importlib
import json
import math
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from topofuse.common import code
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.migrations import FIRST_OUTPUTS, first_operator
from topofuse.fusion import Fusion, Patches, patch_grid
from topofuse.geometry import Encoder
from topofuse.media.images import POINTS

# Tolerances, as fractions of the output's size. An operator's trial is in float32 on the CPU, where processors differ
# by about 1e-6. An encoder's is on the run's own device, in its dtype.
OPERATOR_TOLERANCE = 1e-4
ENCODER_TOLERANCES = {"float32": 1e-2, "bfloat16": 0.15}

# A sample of the trial is its frames, their grid of tokens, and the text tokens ahead of them.
Shape = tuple[int, tuple[int, int], int]
BATCH: list[Shape] = [(2, (2, 2), 2), (0, (1, 1), 0), (1, (2, 3), 1)]
FIRST_ALONE: list[Shape] = [(2, (2, 2), 5)]
TEXT_ALONE: list[Shape] = [(0, (1, 1), 0)]


# --- Fixed numbers, and a short summary of many ---


def _fixed(name: str, *shape: int) -> Tensor:
    """Values from -1 to 1 that depend on the name alone. NumPy promises never to change RandomState's stream."""
    count = math.prod(shape)
    period = min(count, 65521)  # a prime, so that the rows of a large matrix still differ
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, period).astype(np.float32)
    return torch.from_numpy(np.resize(values, count)).view(shape)


def _summary(values: Tensor) -> list[float]:
    """Their root mean square, and four projections of about that size."""
    flat = values.detach().cpu().double().flatten()
    projections = [_fixed(f"projection {number}", len(flat)).double() @ flat for number in range(4)]
    return [float(f"{total / len(flat) ** 0.5:.7g}") for total in (flat.norm(), *projections)]


def _agree(found: Sequence[Sequence[float]], recorded: Sequence[Sequence[float]], tolerance: float) -> bool:
    if len(found) != len(recorded):
        return False
    sizes = np.array(recorded)[:, :1]
    return bool((np.abs(np.subtract(found, recorded)) <= tolerance * sizes + 1e-6).all())


# --- An operator's trial ---


def _fixed_weights(fusion: Fusion) -> dict[str, Tensor]:
    """They stand in for the operator's own, so that the trial shows its code even while the mergers are still zero."""
    stored = fusion.state_dict().keys()
    weights = {}
    for name, tensor in [*fusion.named_parameters(), *fusion.named_buffers()]:
        if not tensor.is_floating_point():
            weights[name] = tensor.detach().cpu().clone()
        elif name not in stored:  # no checkpoint has it, so it is part of the code
            weights[name] = tensor.detach().float().cpu().clone()
        elif tensor.ndim > 1:
            weights[name] = _fixed(name, *tensor.shape) * (3 / tensor[0].numel()) ** 0.5
        else:
            weights[name] = 0.6 + 0.4 * _fixed(name, *tensor.shape)  # positive, as a variance must be
    return weights


@torch.no_grad()
def _changes(
    fusion: Fusion, weights: dict[str, Tensor], trial: Json, batch: list[Shape]
) -> list[tuple[Tensor, Tensor]]:
    """What the operator adds at each of its decoder layers: to the visual tokens (N, D), and to all the others."""
    geometry_width, decoder_width = trial["widths"]
    length = 4 + max(ahead + frames * math.prod(grid) for frames, grid, ahead in batch)
    hidden = _fixed(f"text {length}", len(batch), length, decoder_width)  # (B, T, D)
    visual = torch.zeros(len(batch), length, dtype=torch.bool)
    geometry: dict[int, list[Patches]] = {layer: [] for layer in fusion.geometry_layers}
    for row, (frames, grid, ahead) in enumerate(batch):
        cells = frames * math.prod(grid)
        visual[row, ahead : ahead + cells] = True
        hidden[row, visual[row]] = 3 * _fixed(f"visual {row}", cells, decoder_width)
        for layer, patches in geometry.items():
            shape = (frames, trial["skip"] + math.prod(patch_grid(grid)))
            scales = 10 ** (2 * _fixed(f"scale {row}", *shape, 1) - 1)  # some are small enough for an epsilon to show
            tokens = scales * _fixed(f"geometry {row} {layer}", *shape, geometry_width)
            patches.append(Patches(tokens, patch_grid(grid), trial["skip"]))

    modes = {module: module.training for module in fusion.modules()}
    fusion.eval()
    changes = []
    for layer in fusion.decoder_layers:
        fused = torch.func.functional_call(fusion, weights, (layer, hidden.clone(), visual, geometry))
        if getattr(fused, "shape", None) != hidden.shape:
            raise UserError(f"{type(fusion).__name__}.forward must return a tensor of the shape of `hidden`")
        changes.append(((fused - hidden)[visual], (fused - hidden)[~visual]))
        hidden = fused
    for module, was_training in modes.items():
        module.training = was_training
    return changes


def trial_output(fusion: Fusion, trial: Json) -> list[list[float]]:
    """Five numbers for each of the operator's decoder layers. Stored checkpoints rely on this never changing."""
    changes = _changes(fusion, _fixed_weights(fusion), trial, BATCH)
    return [_summary(torch.cat([at_visual, at_text])) for at_visual, at_text in changes]


def _check_sees_frames_alone(fusion: Fusion, trial: Json) -> None:
    """A clip's tokens are computed once for all its questions, in any batch, so they may depend on nothing else."""
    name = type(fusion).__name__
    weights = _fixed_weights(fusion)
    together, alone, text = (_changes(fusion, weights, trial, batch) for batch in (BATCH, FIRST_ALONE, TEXT_ALONE))
    if not all(change.isfinite().all() for layer in together + text for change in layer):
        raise UserError(f"{name} gives values that are not finite, in a trial where one sample has no frames")
    if any(at_text.abs().max() > 1e-5 for _, at_text in together + text):
        raise UserError(f"{name} changes text tokens, which a shared prefix would get wrong; change only `visual` ones")
    first_in_batch = [_summary(ours[: len(theirs)]) for (ours, _), (theirs, _) in zip(together, alone, strict=True)]
    if not _agree(first_in_batch, [_summary(at_visual) for at_visual, _ in alone], OPERATOR_TOLERANCE):
        raise UserError(
            f"{name} reads the question, other text or other samples, which shared prefixes and packs would get "
            "wrong; read only a sample's own visual tokens and geometry"
        )


def _build(cls: type[Fusion], widths: Sequence[int], pairs: Sequence[Sequence[int]], settings: Json) -> Fusion:
    make: Any = cls
    with torch.random.fork_rng(devices=[]):  # its initial values must not move the run's seed
        return make(*widths, [tuple(pair) for pair in pairs], **settings)


# --- What a checkpoint records ---


@dataclass(frozen=True)
class Operator:
    """An operator's class, with the entry of topofuse.json that it answers to."""

    cls: type[Fusion]
    record: Json  # class, file, pairs, settings, and the trial: its sizes and its output

    @classmethod
    def of(cls, fusion: Fusion, encoder: Encoder, decoder_width: int) -> "Operator":
        """The record of a new operator. One that could not be opened again, or run as it trained, is refused."""
        name = type(fusion).__name__
        try:
            settings = json.loads(json.dumps(fusion.settings))
        except TypeError as error:
            raise UserError(f"the settings of {name} must be numbers, text or lists of them: {error}") from error
        pairs = [list(pair) for pair in fusion.pairs]
        trial = {"widths": [encoder.width, decoder_width], "skip": encoder.skip, "pairs": pairs, "settings": settings}
        _check_sees_frames_alone(fusion, trial)

        record = {"class": name, "file": code.file_name(type(fusion)), "pairs": pairs, "settings": settings}
        operator = cls(type(fusion), record | {"trial": trial | {"output": trial_output(fusion, trial)}})
        if not gives_trial(type(fusion), operator.record):
            raise operator._not_rebuilt()
        return operator

    @classmethod
    def find(cls, record: Json, files: Sequence[Path], where: object, shipped: bool = True) -> "Operator":
        """The class that gives the recorded trial: from these files, from the program itself, or the shipped one."""
        candidates = [each for each in code.subclasses(Fusion, files) if each.__name__ == record["class"]]
        for candidate in candidates:
            if gives_trial(candidate, record):
                return cls(candidate, record)
        if shipped and record["class"] == "LayeredFusion":
            # This is the library's one import of a script.
            candidates.append(importlib.import_module("topofuse.train_fusion").LayeredFusion)
            if gives_trial(candidates[-1], record):
                return cls(candidates[-1], record)

        problem = f"{where} was trained with the operator {record['class']} of {record['file'] or 'a notebook'}"
        if candidates:
            problem += f", and the one in {code.file_name(candidates[0]) or 'this program'} computes something else"
        if not shipped:
            raise UserError(f"{problem}; give this script another --out")
        raise UserError(f"{problem}; give --code with that file as it was in training")

    def build(self, geometry_width: int, decoder_width: int) -> Fusion:
        return _build(self.cls, (geometry_width, decoder_width), self.record["pairs"], self.record["settings"])

    @property
    def is_shipped(self) -> bool:
        """Whether it computes what SpatialStack's does, so that it opens without --code."""
        settings = self.record["settings"]
        if self.record["class"] != "LayeredFusion" or settings.keys() != {"width", "norm"}:
            return False
        return settings["norm"] in FIRST_OUTPUTS and gives_trial(self.cls, first_operator([], **settings))

    def describes(self, record: Json) -> bool:
        """Whether a stored operator is this one."""
        same_arguments = all(record[key] == self.record[key] for key in ("pairs", "settings"))
        return same_arguments and gives_trial(self.cls, record)

    def check_unchanged(self, fusion: Fusion, geometry_width: int, decoder_width: int) -> None:
        """Before a save: the script may have changed the operator since it was recorded."""
        trial = self.record["trial"] | {"widths": [geometry_width, decoder_width]}
        rebuilt = self.build(geometry_width, decoder_width)
        for name, buffer in fusion.named_buffers():
            if name in dict(rebuilt.named_buffers()):  # rounded as the run's own are
                rebuilt.get_buffer(name).copy_(rebuilt.get_buffer(name).to(buffer.dtype))
        same_tensors = fusion.state_dict().keys() == rebuilt.state_dict().keys()
        if not (same_tensors and _agree(trial_output(rebuilt, trial), trial_output(fusion, trial), OPERATOR_TOLERANCE)):
            raise self._not_rebuilt()

    def _not_rebuilt(self) -> UserError:
        name = self.record["class"]
        return UserError(
            f"{name} would open as another operator than it is now. A checkpoint builds it as {name}(geometry_width, "
            "decoder_width, pairs, **settings), so keep all that it depends on in `settings`, parameters and buffers"
        )


def gives_trial(cls: type[Fusion], record: Json) -> bool:
    trial = record["trial"]
    try:
        fusion = _build(cls, trial["widths"], trial["pairs"], trial["settings"])
    except TypeError:  # it takes other settings, so it is another operator
        return False
    return _agree(trial_output(fusion, trial), trial["output"], OPERATOR_TOLERANCE)


def encoder_trial(encoder: Encoder, layers: Sequence[int]) -> Json:
    """What a loaded encoder makes of two fixed frames."""
    frames = []
    for number in range(2):
        coarse = (127.5 + 127.5 * _fixed(f"frame {number}", 6, 8, 3)).byte().numpy()
        frames.append(Image.fromarray(coarse).resize((128, 96), Image.Resampling.BILINEAR))
        frames[-1].info[POINTS] = _fixed(f"points {number}", 16, 16, 3).numpy()
    output = [_summary(tokens) for tokens in encoder(frames, (6, 8), layers)]
    return {"dtype": str(encoder.dtype).removeprefix("torch."), "output": output}


def check_encoder(encoder: Encoder, layers: Sequence[int], recorded: Json | None, where: object) -> None:
    if not recorded or encoder.device.type == "meta":
        return
    found = encoder_trial(encoder, layers)
    tolerance = max(ENCODER_TOLERANCES[trial["dtype"]] for trial in (found, recorded))
    if not _agree(found["output"], recorded["output"], tolerance):
        problem = f"{where} was trained with an encoder {type(encoder).__name__} that computed something else"
        raise UserError(f"{problem}; use its file as it was in training")


# --- What a script does to the model behind the operator's back ---

DROPPED = "and opening the model would drop it. Put it into the operator, or use it only in the loss"


class _Watched:
    """A script's own hook, which may look at a module's tensors and may not change them."""

    def __init__(self, name: str, hook: Callable[..., Any]) -> None:
        self.name = name
        self.hook = hook

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        versions = [tensor._version for tensor in tensors]  # a change in place raises the count
        result = self.hook(module, *arguments)
        returned = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        is_new = any(all(leaf is not tensor for tensor in tensors) for leaf in returned)
        if is_new or versions != [tensor._version for tensor in tensors]:
            raise UserError(f"a hook changes what {self.name} computes, {DROPPED}")
        return result


def watch_hooks(stock: nn.Module) -> None:
    """Call this while none of topofuse's own hooks is in place."""
    for name, module in stock.named_modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in hooks.items():
                if not isinstance(hook, _Watched):
                    hooks[key] = _Watched(name, hook)


def check_parameters(output: Tensor, restored: Collection[int], names: dict[int, str]) -> None:
    """Refuse an output that depends on a parameter whose id is not among those that opening restores."""
    waiting: list[Any] = [output.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in restored:
            raise UserError(f"the decoder's output depends on {names.get(id(leaf), 'a parameter')}, {DROPPED}")
