"""The command line: flag types, the flags that scripts share, and the way from flags to the library's records."""

import argparse
import dataclasses
import gc
import importlib.util
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from topofuse.common import fields, files, limits, ranks
from topofuse.common.errors import UserError, explain, warn
from topofuse.common.outputs import Flags
from topofuse.data import conversations
from topofuse.media.resize import STOCK, check_rule

Record = TypeVar("Record")
AddFlag = Callable[..., object]  # the `add_argument` of a parser or of a group

# These shared flags change how a result is reached, not what it is, so a run may resume with other values.
FREE_FLAGS = {
    "activation_checkpointing",
    "cache_dir",
    "cache_repeats_only",
    "cache_size",
    "device",
    "eval_data",
    "eval_every",
    "eval_rows",
    "keep",
    "max_skipped",
    "merge",
    "micro_batch",
    "no_frozen_cache",
    "ranks",
    "report_to",
    "save_every",
    "workers",
}
KEYWORDS = ("none", "depth")  # of --geometry, whatever folders have these names
OUT_OF_MEMORY = re.compile(r"(?i)out of memory|(can't|cannot|unable to) allocate|ALLOC_FAILED|signal: Killed")
LESS_MEMORY = (
    "Every model needs less with fewer --frames, a smaller --resize, fewer --workers or --dtype bfloat16. To train, "
    "lower --micro-batch or --max-tokens, add --activation-checkpointing or --lora, or use more ranks. To evaluate, "
    "lower --batch-size"
)


# --- Parsing, and how a script ends ---


class _Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        # A flag whose default is worked out later says so in its own words.
        return action.help if action.default is None else super()._get_help_string(action)


class _Parsed(argparse.Namespace):
    """Parsed flags that remember how they were given. `vars` leaves out the slots."""

    __slots__ = ("_changed", "_parser", "_taken", "_typed")

    def __reduce__(self) -> tuple[Any, ...]:
        return argparse.Namespace, (), vars(self)  # a loader worker needs the values, and a parser cannot be pickled


def _as_parsed(kind: object, value: Any, out: Path) -> Any:
    """A flag as the type `kind` gives it, from the JSON that `outputs.describe` made of it."""

    def located(path: str) -> Path:
        return Path(os.path.relpath(out.resolve() / path))

    if kind is layer_pair and value:
        return [tuple(pair) for pair in value]
    if isinstance(value, list):
        return [_as_parsed(kind, entry, out) for entry in value]
    if kind is data_source and value:
        return conversations.Part(located(value["path"]), located(value["root"]), Fraction(str(value["share"])))
    if kind is Path and value:
        return located(value)
    if kind is folder_or_id and value and value.startswith(".") and located(value).is_dir():
        return str(located(value))
    return value


class Parser(argparse.ArgumentParser):
    """`manifest` is the JSON file in --out that records the flags. A flag that is left out is taken from there."""

    def __init__(self, description: str | None = None, manifest: str | None = None, **options: Any) -> None:
        # No abbreviations: one that is unique today would stop working when a flag is added.
        super().__init__(description=description, formatter_class=_Help, allow_abbrev=False, **options)
        self.manifest = manifest
        self.idle: list[tuple[str, str, Callable[[argparse.Namespace], object]]] = []
        self.usual: dict[str, Any] = {}  # the defaults, before a folder's flags took their place
        self.taken: list[argparse.Action] = []

    def no_effect(self, flags: str, when: str, applies: Callable[[argparse.Namespace], object]) -> None:
        """Declare when these flags do nothing. `applies` sees them once the script has filled in their defaults."""
        self.idle.append((flags, when, applies))

    def _take_stored(self, words: Sequence[str]) -> None:
        """Make the flags that --out records the defaults, so that the command ends as the one that began it would."""
        finder = Parser(prog=self.prog, add_help=False)
        finder.add_argument("--out", type=Path)
        out = finder.parse_known_args(words)[0].out
        if not (out and self.manifest and (out / self.manifest).is_file()):
            return
        try:
            stored = files.read_stored(out / self.manifest).get("flags", {})
        except UserError as error:
            self.exit(1, f"error: {error}\n")

        actions = {action.dest: action for action in reversed(self._actions)}
        if not stored.keys() <= {*actions, "command"}:
            return  # it is another script's folder, which `outputs.claim` refuses
        for name, value in stored.items():
            if name not in actions or not actions[name].option_strings or name == "code":  # no folder may name code
                continue
            value = _as_parsed(actions[name].type, value, out)
            if name == "cache_dir" and value and not value.is_dir():  # the folder has moved away from its cache
                continue
            if not {word.partition("=")[0] for word in words}.intersection(actions[name].option_strings):
                self.set_defaults(**{name: value})  # a flag that appends would add what is typed to this
            actions[name].required = False
            self.taken.append(actions[name])

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.usual = {action.dest: action.default for action in reversed(self._actions)}
        if self.manifest:
            self._take_stored(sys.argv[1:] if args is None else args)
        return super().parse_known_args(args, namespace)

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        parsed = _Parsed(**vars(super().parse_args(args, namespace)))
        parser = self
        for action in self._actions:
            if isinstance(action, argparse._SubParsersAction):
                parser = action.choices[getattr(parsed, action.dest)]

        words = {word.partition("=")[0] for word in (sys.argv[1:] if args is None else args)}
        unusual = {name for name, default in parser.usual.items() if getattr(parsed, name, default) != default}
        parsed._parser = parser
        parsed._typed = {action.dest for action in parser._actions if words.intersection(action.option_strings)}
        parsed._changed = parsed._typed & unusual
        parsed._taken = [action.option_strings[0] for action in parser.taken if action.dest in unusual - parsed._typed]
        return parsed

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def before_imports(parse_args: Callable[[], object]) -> None:
    """Check the flags, and pause the garbage collector until `run`. It would take a third of the imports' time."""
    parse_args()
    gc.disable()


def run(main: Callable[[], None]) -> None:
    """Call a script's `main`. A mistake ends it with one line of text in place of a traceback."""
    if not gc.isenabled():
        gc.freeze()  # what has been imported stays, and need not be looked at again
        gc.enable()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {explain(error)}")
    except (MemoryError, RuntimeError) as error:  # PyTorch has a class of its own for this only on a GPU
        if not isinstance(error, MemoryError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        sys.exit(f"error: out of memory. {LESS_MEMORY}. {' '.join(explain(error).split())}")
    except KeyboardInterrupt:
        print("interrupted; the same command carries on", file=sys.stderr)
        sys.exit(130)


# --- From flags to the library's records ---


def fill(record_class: type[Record], args: argparse.Namespace) -> Record:
    """A dataclass whose fields take the values of the flags with the same names."""
    declared = dataclasses.fields(record_class)  # type: ignore[arg-type]
    return record_class(**{field.name: getattr(args, field.name) for field in declared})


def record(args: argparse.Namespace, free: Collection[str] = (), unrecorded: Collection[str] = ()) -> Flags:
    """The flags for the output folder, once their defaults are filled in. Says which were taken, and which do nothing.

    A run may resume with other values of the `free` and `unrecorded` ones.
    """
    warn_of_idle_flags(args)
    if args._taken:
        ranks.say(f"taking {', '.join(args._taken)} from {args.out / args._parser.manifest}")

    names = {"command", *args._parser.usual} - {"out", "code", *unrecorded}  # not what a script has added to `args`
    values = {name: value for name, value in vars(args).items() if name in names}
    for action in args._parser._actions:
        name = values.get(action.dest)
        if action.type is folder_or_id and name and name not in KEYWORDS and Path(name).is_dir():
            values[action.dest] = Path(name)  # so that it is found from any working directory
    return Flags(values, frozenset(args._typed), frozenset(args._changed), frozenset({*FREE_FLAGS, *free}))


def typed(args: argparse.Namespace, flags: str) -> list[str]:
    """Those of these flags that the command itself gave."""
    return [flag for flag in flags.split() if flag.removeprefix("--").replace("-", "_") in args._typed]


def usual(args: argparse.Namespace, name: str) -> Any:
    """A flag's default, as the script declares it."""
    return args._parser.usual[name]


def resumes(args: argparse.Namespace) -> bool:
    """Whether --out holds a run of this script already."""
    return bool(args._parser.taken)


def given(args: argparse.Namespace, flag: str) -> bool:
    """Whether the command or its --out has set this flag, so that no default may follow the data."""
    return bool(typed(args, flag)) or any(flag in action.option_strings for action in args._parser.taken)


# --- Flags that have no effect ---


def no_effect(args: argparse.Namespace, flags: str, when: str) -> None:
    """Warn of those of these flags that were typed. Call it where the data decides; else use `Parser.no_effect`."""
    idle = typed(args, flags)
    if idle and ranks.RANK == 0:
        warn(f"{' and '.join(idle)} {'have' if len(idle) > 1 else 'has'} no effect {when}")


def warn_of_idle_flags(args: argparse.Namespace) -> None:
    """Each flag gets the first reason that was declared for it."""
    named: set[str] = set()
    for flags, when, applies in args._parser.idle:
        if applies(args):
            no_effect(args, " ".join(flag for flag in flags.split() if flag not in named), when)
            named.update(flags.split())


# --- Flag types ---


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    """A finite int or float from `least` to `most`."""

    def parse(text: str) -> float:
        value = kind(text)
        if not least <= value <= most or value == math.inf:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own messages
    return parse


COUNT = number(int, 0)
POSITIVE = number(int, 1)
FRACTION = number(float, 0, 1)


def layers(text: str) -> list[int]:
    """'13-21', '17' or '3,7-9', zero-based and inclusive."""
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise argparse.ArgumentTypeError(f"write layers as 13-21, 17 or 3,7-9, not {text!r}")
        chosen.update(span)
    return sorted(chosen)


def layer_pair(text: str) -> tuple[int, int]:
    """GEOMETRY:DECODER, where decoder layer -1 is the input of layer 0."""
    match = re.fullmatch(r"(\d+):(-1|\d+)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"write a pair as 11:0, or as 23:-1 to add before the decoder, not {text!r}")
    return int(match[1]), int(match[2])


def resize(text: str) -> str:
    try:
        return check_rule(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("--resize ")) from error


def untiled_resize(text: str) -> str:
    if text == STOCK:
        raise argparse.ArgumentTypeError(
            "stock is only for evaluate.py, since this script needs each image as one grid"
        )
    return resize(text)


def data_source(text: str) -> conversations.Part:
    """PATH[,root=FOLDER][,share=0.6]"""
    path, *rest = re.split(r",(root|share)=", text)
    options = dict(zip(rest[::2], rest[1::2], strict=True))
    share = options.get("share", "1")
    if not re.fullmatch(r"(\d*\.)?\d+", share) or not 0 < Fraction(share) <= 1:
        raise argparse.ArgumentTypeError(f"share must be above 0 and at most 1, as in share=0.6; got {text!r}")
    root = Path(options.get("root", Path(path).parent))
    return conversations.Part(Path(path).expanduser(), root.expanduser(), Fraction(share))


def column_names(text: str) -> str:
    try:
        fields.parse_columns([text])
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def folder_or_id(text: str) -> str:
    """Marks a flag whose value may be a path, which an output folder then records relative to itself."""
    return text


def code_file(text: str) -> Path:
    path = Path(text).expanduser()
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file; give the Python file that defines the class")
    return path


def tracker(text: str) -> str:
    if text in ("tensorboard", "wandb") and not importlib.util.find_spec(text):
        raise argparse.ArgumentTypeError(f"{text} is not installed; `pip install {text}`")
    return text


def arms(texts: list[str]) -> dict[str, list[Path]]:
    """What `compare` takes: FOLDER, or NAME=FOLDER,FOLDER,... for several seeds. Returns the folders by name."""
    found: dict[str, list[Path]] = {}
    for text in texts:
        if "=" in text and not Path(text).is_dir():
            name, _, listed = text.partition("=")
            folders = [Path(folder) for folder in listed.split(",")]
        else:
            name = Path(text).resolve().name
            if name in found:
                name = f"{name} ({len(found) + 1})"
            folders = [Path(text)]
        if name in found:
            raise UserError(f"two arms are called {name}")
        if len({folder.resolve() for folder in folders}) < len(folders):
            raise UserError(f"{name} lists one folder twice, and a run is only one seed")
        found[name] = folders
    if len(found) < 2:
        raise UserError("compare needs at least two arms")
    return found


# --- Flags that several scripts share ---


def add_code_flag(add: AddFlag) -> None:
    add(
        "--code",
        type=code_file,
        action="append",
        default=[],
        metavar="FILE",
        help="a Python file with an operator, encoder or benchmark of your own; it is run. Repeat for several",
    )


def add_model_flags(
    parser: Parser,
    default_resize: str = "native",
    default_frames: str = "all",
    clips: bool = True,
    controls: Sequence[str] = ("none", "other"),
    stock: bool = False,
) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        type=folder_or_id,
        default="Qwen/Qwen3.5-4B",
        help="hub id, model folder, or a run or checkpoint of either trainer",
    )
    add_code_flag(add)
    add(
        "--resize",
        type=resize if stock else untiled_resize,
        help=f"native, {'stock, ' if stock else ''}fit:SIDE, crop:WIDTH or area:MIN-MAX (default: the checkpoint's, "
        f"else {default_resize})",
    )
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto is CUDA where there is one")
    add("--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="auto is bfloat16 on CUDA only")
    if not clips:
        return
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
    add(
        "--geometry-control",
        choices=controls,
        help="with other, the geometry encoder sees another scene (default: the checkpoint's, else none)",
    )
    add("--cache-dir", type=Path, help="folder that keeps what frozen weights computed (default: memory only)")
    add("--cache-size", type=number(float, 0, 10**6), default=100, help="most GiB in --cache-dir")
    parser.no_effect("--cache-size --cache-repeats-only", "without --cache-dir", lambda args: not args.cache_dir)


def add_columns_flag(add: AddFlag) -> None:
    add(
        "--columns",
        type=column_names,
        nargs="+",
        metavar="FIELD=COLUMN",
        help="your own columns for any field, as in question=Q options=a0,a1,a2; ignore=COLUMN leaves one out",
    )


def add_conversation_flags(parser: Parser) -> None:
    add = parser.add_argument_group("data").add_argument
    sources: dict[str, Any] = {"type": data_source, "nargs": "+", "metavar": "SOURCE"}
    add(
        "--data",
        **sources,
        required=True,
        help="PATH[,root=FOLDER][,share=0.6]: a table of conversations or questions, or a folder of scenes",
    )
    add_columns_flag(add)
    add("--frame-interval", type=number(float, 1e-3), default=2.0, help="seconds of video for each frame")
    add("--min-frames", type=number(int, 1, 1024), default=4, help="per video; the most is --frames, by default 8")
    add(
        "--eval-data",
        **sources,
        help="held-out conversations to measure the loss and accuracy on; of a folder of scenes, its val.jsonl",
    )
    add("--allow-vsibench", action="store_true", help="train on rows that show the rooms which VSI-Bench asks about")
    add("--eval-every", type=COUNT, default=100, help="steps between measurements on --eval-data; 0 for none")
    add("--eval-rows", type=POSITIVE, default=500, help="most rows to measure on, evenly spaced")
    parser.no_effect("--eval-every --eval-rows", "without --eval-data", lambda args: not args.eval_data)
    parser.no_effect("--eval-data --eval-rows", "with --eval-every 0", lambda args: not args.eval_every)


def add_scene_flags(parser: Parser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path, required=True, help="folder from import_scans.py or render_scenes.py")
    add("--eval-every", type=COUNT, default=100, help="steps between measurements on val.jsonl; 0 for none")
    add("--eval-scenes", type=POSITIVE, default=50, help="most scenes to measure on")
    parser.no_effect("--eval-scenes", "with --eval-every 0", lambda args: not args.eval_every)


def add_pooling_flags(add: AddFlag, inherited: bool = False) -> None:
    default = "default: the probe's, else" if inherited else "default:"
    add(
        "--pool",
        choices=["mask", "names", "tokens"],
        help="an object is the visual tokens under its mask, or its name in the prompt; or each visual token is an "
        f"object, placed by depth, which needs no labels ({default} mask)",
    )
    add("--threshold", type=FRACTION, help=f"fraction of a token that an object's mask must cover ({default} 0.3)")
    add(
        "--tau",
        type=number(float, 1e-6),
        help=f"a fixed width of the 3D graph, in the scene's units ({default} half a scene's median distance)",
    )


def add_max_skipped(add: AddFlag) -> None:
    add(
        "--max-skipped",
        type=FRACTION,
        default=0.25,
        help="stop if more than this fraction of a source or task is skipped",
    )


def add_lora_flags(add: AddFlag) -> None:
    add("--lora-rank", type=number(int, 1, 4096), default=16, help="rank of each adapter")
    add("--lora-alpha", type=POSITIVE, default=32, help="an adapter's output is scaled by alpha / rank")
    add("--lora-dropout", type=number(float, 0, 0.99), default=0.05, help="on each adapter's input")


def add_training_flags(parser: Parser, **recipe: object) -> None:
    """`recipe` holds the paper's value for each flag of the first group, so that it stands in the trainer."""
    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, required=True, help="folder to write; given again, it supplies the flags that are left out")
    add("--merge", action="store_true", help="also write OUT/merged/, which transformers opens; a finished run too")
    add(
        "--report-to",
        type=tracker,
        nargs="+",
        choices=["tensorboard", "wandb", "none"],
        help="log there too (default: none)",
    )
    add("--dry-run", action="store_true", help="check the data, and estimate the memory of a GPU; loads no weights")
    add("--ranks", type=POSITIVE, help="with --dry-run, the GPUs to plan for (default: torchrun's, else one)")
    parser.no_effect("--ranks", "without --dry-run; torchrun sets the number of ranks", lambda args: not args.dry_run)

    group = parser.add_argument_group("optimiser (AdamW, gradients clipped to norm 1)")
    add = group.add_argument
    usual = "left out, at most 3 epochs" if recipe["steps"] else "default: one epoch, or up to 3 to reach 100 steps"
    length = group.add_mutually_exclusive_group().add_argument
    length("--steps", type=POSITIVE, help=f"optimiser steps ({usual})")
    length("--epochs", type=number(float, 1e-9), help="passes over the data, in place of --steps")
    add("--batch-size", type=POSITIVE, help="samples per step, over all ranks; left out, it shrinks to fit small data")
    add("--lr", type=number(float, 0), help="peak learning rate")
    add("--schedule", choices=["constant", "cosine"], help="after the warm-up")
    add("--warmup", type=number(float, 0), help="steps of linear warm-up; below 1, a fraction of --steps")
    add("--weight-decay", type=number(float, 0), help="on matrices, not on biases and norms")
    add("--save-every", type=POSITIVE, help="steps between checkpoints")
    parser.set_defaults(**recipe)
    parser.no_effect("--schedule", "when --warmup lasts all the --steps", lambda args: args.warmup >= args.steps)

    add = parser.add_argument_group("running").add_argument
    add("--seed", type=number(int, 0, limits.SEED), default=0, help="sets initial weights, data order and dropout")
    add("--pack", action="store_true", help="draw a clip's questions together, and run its frames once for them all")
    add("--pack-size", type=COUNT, default=8, help="the most questions in a pack; 0 is no limit")
    parser.no_effect("--pack-size", "without --pack", lambda args: not args.pack)
    add("--no-frozen-cache", action="store_true", help="the plain path: every step computes everything from the pixels")
    add(
        "--frozen-cache",
        dest="no_frozen_cache",
        action="store_false",
        default=argparse.SUPPRESS,
        help="resume with the cache a run that began without it",
    )
    add(
        "--cache-repeats-only",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="keep in --cache-dir only what this run will meet again",
    )
    parser.no_effect(
        "--cache-dir --cache-size --cache-repeats-only", "with --no-frozen-cache", lambda args: args.no_frozen_cache
    )
    add(
        "--micro-batch",
        type=POSITIVE,
        help="the most samples, or packs, in a forward pass on each rank (default: to fill the longest row's room)",
    )
    add(
        "--activation-checkpointing",
        action=argparse.BooleanOptionalAction,
        help="recompute every decoder layer to save memory, or none (default: on a GPU, those that lack room)",
    )
    add("--workers", type=COUNT, default=2, help="processes per rank that load samples ahead of the step")
    add("--keep", type=POSITIVE, default=2, help="newest checkpoints to keep")
    add("--max-tokens", type=number(int, 2, limits.TOKENS), default=12_800, help="longer samples are skipped")
    add_max_skipped(add)
