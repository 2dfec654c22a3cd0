"""A model is never run with other code than it was trained with.

A checkpoint holds no code. It records what its operator, and an encoder of the user's own, give in a trial on a fixed
input, and a class opens the checkpoint only if it gives the same. So comments may change, and results may not.
Training refuses whatever opening would not bring back.

Axes: B samples, T tokens, N visual tokens, D the decoder's width.
"""

import copy
import importlib
import json
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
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

OTHER_CODE = "it computes something else"
MODULE_ATTRIBUTES = set(vars(nn.Module()))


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
    """They stand in for all that a checkpoint stores, so that the trial shows the code while the mergers are zero."""
    stored = fusion.state_dict().keys()
    weights = {}
    for name, tensor in [*fusion.named_parameters(), *fusion.named_buffers()]:
        if name not in stored:
            continue
        if tensor.is_floating_point() and tensor.ndim > 1:
            weights[name] = _fixed(name, *tensor.shape) * (3 / tensor[0].numel()) ** 0.5
        elif tensor.is_floating_point():
            weights[name] = 0.6 + 0.4 * _fixed(name, *tensor.shape)  # positive, as a variance must be
        else:  # a count of steps is well past zero, and indices stay valid
            weights[name] = tensor if tensor.ndim else torch.tensor(1000).to(tensor.dtype)
    return weights


@contextmanager
def _on_trial(fusion: Fusion) -> Iterator[None]:
    """In eval mode. Whatever the operator notes down meanwhile, such as a router's own loss, is forgotten again."""
    before = {module: dict(vars(module)) for module in fusion.modules()}
    for module, attributes in before.items():
        notes = {name: value for name, value in attributes.items() if isinstance(value, list | dict | set)}
        vars(module).update({name: copy.copy(value) for name, value in notes.items() if name not in MODULE_ATTRIBUTES})
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            fusion.eval()
            yield
    except Exception as error:
        error.add_note("This was the operator's trial: small grids on the CPU, and a sample of text with no frames.")
        raise
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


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

    # A buffer that no checkpoint has is part of the code, so it keeps its values.
    tensors = dict(weights)
    for name, buffer in fusion.named_buffers():
        tensors[name] = weights.get(name, buffer.float() if buffer.is_floating_point() else buffer).cpu().clone()

    changes = []
    with _on_trial(fusion):
        for layer in fusion.decoder_layers:
            fused = torch.func.functional_call(fusion, tensors, (layer, hidden.clone(), visual, geometry))
            if getattr(fused, "shape", None) != hidden.shape:
                raise UserError(f"{type(fusion).__name__}.forward must return a tensor of the shape of `hidden`")
            changes.append(((fused - hidden)[visual], (fused - hidden)[~visual]))
            hidden = fused
    return changes


def trial_output(fusion: Fusion, trial: Json, weights: dict[str, Tensor] | None = None) -> list[list[float]]:
    """Five numbers for each of the operator's decoder layers. Stored checkpoints rely on this never changing."""
    changes = _changes(fusion, weights or _fixed_weights(fusion), trial, BATCH)
    return [_summary(torch.cat([at_visual, at_text])) for at_visual, at_text in changes]


def _check_sees_frames_alone(fusion: Fusion, trial: Json) -> None:
    """A clip's tokens are computed once for all its questions, in any batch, so they may depend on nothing else."""
    name = type(fusion).__name__
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in fusion.modules()):
        raise UserError(f"{name} has a batch norm, which reads other samples while it trains; use a layer norm")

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
        torch.default_generator.manual_seed(0)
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
        trial: Json = {
            "widths": [encoder.width, decoder_width],
            "skip": encoder.skip,
            "pairs": pairs,
            "settings": settings,
        }
        record = {"class": name, "file": code.file_name(type(fusion)), "pairs": pairs, "settings": settings}
        operator = cls(type(fusion), record | {"trial": trial})

        rebuilt = operator.build(encoder.width, decoder_width)
        _check_sees_frames_alone(rebuilt, trial)
        trial["output"] = trial_output(rebuilt, trial)
        operator.check_unchanged(fusion, encoder.width, decoder_width)
        return operator

    @classmethod
    def find(cls, record: Json, files: Sequence[Path], where: object) -> "Operator":
        """The class that gives the recorded trial: from these files, from the program itself, or the shipped one."""
        candidates = [each for each in code.subclasses(Fusion, files) if each.__name__ == record["class"]]
        for candidate in candidates:
            if gives_trial(candidate, record):
                return cls(candidate, record)
        if record["class"] == "LayeredFusion":
            # This is the library's one import of a script.
            candidates.append(importlib.import_module("topofuse.train_fusion").LayeredFusion)
            if gives_trial(candidates[-1], record):
                return cls(candidates[-1], record)

        problem = f"{where} was trained with the operator {record['class']} of {record['file'] or 'a notebook'}"
        if candidates:
            problem += f", and the one in {code.file_name(candidates[0]) or 'this program'} computes something else"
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

    def differences(self, record: Json) -> str | None:
        """How a stored operator differs from this one, if it does. A setting that is newer counts as its default."""
        if not gives_trial(self.cls, record):
            return OTHER_CODE
        stored = _build(self.cls, self.record["trial"]["widths"], record["pairs"], record["settings"]).settings
        theirs = json.loads(json.dumps(stored)) | {"pairs": record["pairs"]}
        ours = self.record["settings"] | {"pairs": self.record["pairs"]}
        changed = [name for name in theirs | ours if theirs.get(name) != ours.get(name)]
        return ", ".join(f"its {name} is {theirs.get(name)}, not {ours.get(name)}" for name in changed) or None

    def check_unchanged(self, fusion: Fusion, geometry_width: int, decoder_width: int) -> None:
        """Before a save: the script may have changed the operator since it was recorded."""
        trial = self.record["trial"] | {"widths": [geometry_width, decoder_width]}
        rebuilt = self.build(geometry_width, decoder_width)
        for name, buffer in fusion.named_buffers():
            if name in dict(rebuilt.named_buffers()):  # rounded as the run's own are
                rebuilt.get_buffer(name).copy_(rebuilt.get_buffer(name).to(buffer.dtype))
        same_tensors = fusion.state_dict().keys() == rebuilt.state_dict().keys()
        weights = _fixed_weights(rebuilt)
        if same_tensors and _agree(
            trial_output(rebuilt, trial, weights), trial_output(fusion, trial, weights), OPERATOR_TOLERANCE
        ):
            return
        raise UserError(
            f"{self.record['class']} would open as another operator than it is now. A checkpoint builds it from "
            "its constructor's arguments, so keep all that it depends on in those, in parameters and in buffers"
        )


def gives_trial(cls: type[Fusion], record: Json) -> bool:
    trial = record["trial"]
    try:
        output = trial_output(_build(cls, trial["widths"], trial["pairs"], trial["settings"]), trial)
    except (TypeError, IndexError, RuntimeError):  # it takes other settings or sizes, so it is another operator
        return False
    return _agree(output, trial["output"], OPERATOR_TOLERANCE)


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
