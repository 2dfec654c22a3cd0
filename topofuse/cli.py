"""Flag types, the flags that several scripts share, and how a script ends."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from topofuse.common import limits
from topofuse.common.errors import UserError

OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|unable to) allocate|ALLOC_FAILED|signal: Killed", re.IGNORECASE
)
LESS_MEMORY = (
    "Every model needs less with fewer --frames, a smaller --resize, fewer --workers or --dtype bfloat16. To train, "
    "lower --micro-batch or --max-tokens, add --activation-checkpointing or --lora, or use more ranks. To evaluate, "
    "lower --batch-size"
)


class _Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        # A flag whose default is worked out later says so in its own words.
        return action.help if action.default is None else super()._get_help_string(action)


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None = None, **options: object) -> None:
        # No abbreviations: one that is unique today would stop working when a flag is added.
        super().__init__(description=description, formatter_class=_Help, allow_abbrev=False, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def run(main: Callable[[], None]) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # PyTorch has a class of its own for this only on a GPU
        if not isinstance(error, MemoryError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        sys.exit(f"error: out of memory. {LESS_MEMORY}. {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        print("interrupted; the same command carries on", file=sys.stderr)
        sys.exit(130)


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    """A flag type: a finite int or float from `least` to `most`."""

    def parse(text: str) -> float:
        value = kind(text)
        if not least <= value <= most or value == math.inf:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own messages
    return parse


def layers(text: str) -> list[int]:
    """A flag type: '13-21', '17' or '3,7-9', zero-based and inclusive."""
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise argparse.ArgumentTypeError(f"write layers as 13-21, 17 or 3,7-9, not {text!r}")
        chosen.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(chosen)


def layer_pair(text: str) -> tuple[int, int]:
    """A flag type: GEOMETRY:DECODER, where decoder layer -1 is the input of layer 0."""
    if not (match := re.fullmatch(r"(\d+):(-1|\d+)", text)):
        raise argparse.ArgumentTypeError(f"write a pair as 11:0, or as 23:-1 to add before the decoder, not {text!r}")
    return int(match[1]), int(match[2])


def resize(text: str) -> str:
    """A flag type: one of the rules that topofuse.media.Resize implements."""
    match = re.fullmatch(r"native|crop:(\d+)|area:(\d+)-(\d+)", text)
    if (
        not match
        or (match[1] and not 28 <= int(match[1]) <= 4096)
        or (match[2] and not 0 < int(match[2]) <= int(match[3]))
    ):
        raise argparse.ArgumentTypeError(f"must be native, crop:WIDTH (28 to 4096) or area:MIN-MAX, not {text!r}")
    return text


def arms(texts: list[str]) -> dict[str, list[Path]]:
    """What `compare` takes: FOLDER, or NAME=FOLDER,FOLDER,... for several seeds. Returns the folders by name."""
    found: dict[str, list[Path]] = {}
    for text in texts:
        name, named, listed = text.partition("=")
        if Path(text).is_dir() or not named:
            plain = Path(text).resolve().name
            name, folders = plain if plain not in found else text, [Path(text)]
        else:
            folders = [Path(folder) for folder in listed.split(",")]
        if name in found:
            raise UserError(f"two arms are called {name}")
        found[name] = folders
    if len(found) < 2:
        raise UserError("compare needs at least two arms")
    return found


def add_model_flags(
    parser: argparse.ArgumentParser, default_resize: str = "native", default_frames: str = "all", clips: bool = True
) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default="Qwen/Qwen3.5-4B",
        help="hub id, model folder, or a run or checkpoint folder of either trainer",
    )
    add(
        "--resize",
        type=resize,
        help=f"native, crop:WIDTH or area:MIN-MAX (default: the checkpoint's, else {default_resize})",
    )
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA where there is one")
    add(
        "--dtype",
        choices=["auto", "float32", "bfloat16"],
        default="auto",
        help="auto is bfloat16 on CUDA, else float32",
    )
    if clips:
        add(
            "--frames",
            type=number(int, 1, limits.FRAMES),
            help=f"most frames per clip, evenly spaced (default: {default_frames})",
        )
        add(
            "--clips-as",
            choices=["video", "images"],
            help="how frames enter (default: the checkpoint's; else video, where the model has it and is not fused)",
        )
        add("--cache-dir", type=Path, help="folder that keeps what frozen weights computed (default: memory only)")
        add("--cache-size", type=number(float, 0, 10**6), default=100, help="most GiB in --cache-dir")


def add_pooling_flags(add: Callable[..., object], inherited: bool = False) -> None:
    default = "default: the probe's, else" if inherited else "default:"
    add(
        "--pool",
        choices=["mask", "names"],
        help=f"an object is its visual tokens, or its name in the prompt ({default} mask)",
    )
    add("--threshold", type=number(float, 0, 1), help=f"share of a token that an object must cover ({default} 0.3)")


def add_max_skipped(add: Callable[..., object]) -> None:
    add("--max-skipped", type=number(float, 0, 1), default=0.25, help="stop if more than this share has to be skipped")


def add_lora_flags(add: Callable[..., object]) -> None:
    add("--lora-rank", type=number(int, 1, 4096), default=16, help="rank of each adapter")
    add("--lora-alpha", type=number(int, 1), default=32, help="an adapter's output is scaled by alpha / rank")
    add("--lora-dropout", type=number(float, 0, 0.99), default=0.05, help="on each adapter's input")


def add_training_flags(parser: argparse.ArgumentParser, **recipe: object) -> None:
    """`recipe` holds the paper's value for each flag of the first group, so that it stands in the trainer."""
    add = parser.add_argument_group("optimiser (AdamW, gradients clipped to norm 1)").add_argument
    add("--steps", type=number(int, 1), help="optimiser steps" + ("" if recipe["steps"] else " (default: one epoch)"))
    add("--batch-size", type=number(int, 1), help="samples per step, over all ranks")
    add("--lr", type=number(float, 0), help="peak learning rate")
    add("--schedule", choices=["constant", "cosine"], help="after the warm-up")
    add("--warmup", type=number(float, 0), help="steps of linear warm-up; below 1, a share of --steps")
    add("--weight-decay", type=number(float, 0), help="on matrices, not on biases and norms")
    add("--save-every", type=number(int, 1), help="steps between checkpoints")
    parser.set_defaults(**recipe)

    add = parser.add_argument_group("running").add_argument
    add(
        "--seed",
        type=number(int, 0, limits.SEED),
        default=0,
        help="sets the initial weights, the data order and dropout",
    )
    add("--pack", action="store_true", help="draw a clip's questions together, and run its frames once for them all")
    add("--no-frozen-cache", action="store_true", help="the plain path: every step computes everything from the pixels")
    add("--micro-batch", type=number(int, 1), default=1, help="samples, or packs, per forward pass on each rank")
    add(
        "--activation-checkpointing",
        action=argparse.BooleanOptionalAction,
        help="recompute decoder layers to save memory (default: only for a whole decoder on a GPU)",
    )
    add("--workers", type=number(int, 0), default=2, help="processes per rank that load samples ahead of the step")
    add("--keep", type=number(int, 1), default=2, help="newest checkpoints to keep")
    add(
        "--max-tokens",
        type=number(int, 2, limits.TOKENS),
        default=12_800,
        help="longer samples are skipped and counted",
    )
    add_max_skipped(add)
