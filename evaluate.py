"""Score a model on spatial benchmarks, by their official protocols.

run      answer a benchmark's questions with greedy decoding. A scene is decoded, encoded and passed through the
         decoder once, however many questions it has. Writes predictions.jsonl as answers come, and results.json at
         the end. The same command again resumes, and under torchrun the ranks take whole scenes.
score    score anyone's predictions; needs no model and no media
compare  a table and a plot of several runs, with paired intervals
ask      put your own questions about a clip or some images

    torchrun --nproc-per-node 8 evaluate.py run --model out/run --benchmark vsibench --out out/vsibench
    python evaluate.py run --model HuggingFaceTB/SmolVLM-256M-Instruct --benchmark synspat --data data/small \\
        --out out/eval --limit 10
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from topofuse import benchmarks, cli
from topofuse.benchmarks import BENCHMARKS

# --- Settings ---


def add_benchmark_flags(add: cli.AddFlag) -> None:
    add("--benchmark", choices=BENCHMARKS, required=True, help="synspat is a folder of scenes; custom is your JSONL")
    add("--data", type=Path, help="the folder as the hub publishes it, or your own (default: download it)")
    choices = [f"{name}: {'|'.join(entry.splits)}" for name, entry in BENCHMARKS.items() if len(entry.splits) > 1]
    add("--split", help="; ".join(choices))
    add("--limit", type=cli.POSITIVE, help="keep the first N questions (default: all)")
    add("--out", type=Path, required=True, help="folder to write")


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, model: bool) -> cli.AddFlag:
        sub = commands.add_parser(name, description=purpose, help=purpose)
        if model:
            cli.add_model_flags(sub, default_resize="the protocol's", default_frames="32; for synspat, all")
            sub.add_argument("--seed", type=cli.COUNT, default=0, help="recorded only; decoding is greedy")
        return sub.add_argument

    add = command("run", "answer a benchmark's questions and score them", model=True)
    add_benchmark_flags(add)
    add("--max-new-tokens", type=cli.POSITIVE, help="longest reply (default: the benchmark's)")
    add("--batch-size", type=cli.POSITIVE, default=8, help="questions per forward pass, on each rank")
    add("--no-prefix-reuse", action="store_true", help="the plain path: every question alone, from the pixels")
    add("--blind", action="store_true", help="control: send no images")
    add("--geometry-control", choices=["zero", "other"], help="control: zero features, or another scene's")
    add("--workers", type=cli.COUNT, default=2, help="processes per rank that decode media ahead of the model")
    cli.add_max_skipped(add)

    add = command("score", "score a file of predictions", model=False)
    add_benchmark_flags(add)
    add("--predictions", type=Path, required=True, help=".jsonl or .json rows with id and prediction")

    add = command("compare", "paired differences from the first run", model=False)
    add("arms", nargs="+", metavar="EVAL", help="a folder, or NAME=FOLDER,FOLDER,... for the seeds of one arm")
    add("--out", type=Path, help="folder to write (default: a new one beside the first run)")

    add = command("ask", "answer questions about your own media", model=True)
    add("questions", nargs="+", metavar="QUESTION")
    add("--media", type=Path, action="append", required=True, help="a video, frame folder or image; repeat for images")
    add("--max-new-tokens", type=cli.POSITIVE, default=128, help="longest reply")

    args = parser.parse_args(argv)
    if args.command in ("run", "score"):
        benchmark = BENCHMARKS[args.benchmark]
        args.split = args.split or benchmark.splits[0]
        if args.split not in benchmark.splits:
            parser.error(f"--split: {args.benchmark} has {', '.join(benchmark.splits)}")
        if not args.data and not benchmark.hub_id:
            parser.error(f"--benchmark {args.benchmark} needs --data")
    if args.command == "run" and args.blind and args.geometry_control:
        parser.error("--blind leaves no geometry for --geometry-control")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)  # answers --help, or a wrong flag, ahead of the slow ones

import numpy as np
import torch
from tqdm import tqdm

import topofuse
from topofuse.backbones.base import Backbone
from topofuse.benchmarks import synspat
from topofuse.benchmarks.base import MODELS_OWN, Benchmark
from topofuse.benchmarks.item import Item
from topofuse.benchmarks.rows import read_rows
from topofuse.common import files, json_files, ranks
from topofuse.common.devices import pick_dtype
from topofuse.common.errors import UserError, explain
from topofuse.common.json_files import Json
from topofuse.common.weights import download
from topofuse.media.references import Media
from topofuse.model import checkpoint, decoding
from topofuse.model.cache import TensorCache
from topofuse.model.inputs import Sample, about_media, ask_again
from topofuse.model.preprocessing import Preprocessing
from topofuse.model.spec import ModelSpec
from topofuse.model.vlm import Vlm
from topofuse.reports import scores, stats
from topofuse.reports.comparison import comparison
from topofuse.runs import feeding, outputs
from topofuse.runs.ledger import Ledger, check_skipped

# --- The benchmark and its protocol ---


def read_benchmark(args: argparse.Namespace) -> tuple[Benchmark, list[Item], str | None]:
    """All its items, and the revision that was downloaded if there is no --data."""
    benchmark = BENCHMARKS[args.benchmark]
    if args.data or not benchmark.hub_id:
        return benchmark, benchmarks.read(benchmark, args.data, args.split), None
    wanted = list(benchmark.tables)
    if args.command == "run" and not args.blind:
        wanted += benchmark.media
    root = download(benchmark.hub_id, None, wanted, "dataset")
    return benchmark, benchmarks.read(benchmark, root, args.split), root.name


def fingerprint(items: Sequence[Item]) -> str:
    return files.digest([(item.id, item.task, item.scene, item.prompt, item.answer, item.labels) for item in items])


def apply_protocol(args: argparse.Namespace, benchmark: Benchmark, items: Sequence[Item]) -> ModelSpec:
    """Find the model, and fill in from the benchmark whatever the flags leave open."""
    protocol = Preprocessing(benchmark.resize, benchmark.clips_as, benchmark.max_pixels, is_protocol=True)
    spec = checkpoint.find(args.model, Preprocessing(args.resize, args.clips_as), default=protocol)
    if benchmark.system != MODELS_OWN:
        spec.backbone.system = benchmark.system
    if args.geometry_control and not spec.fusion:
        raise UserError(f"--geometry-control needs a fused model, and {args.model} is not one")

    args.frames = args.frames or benchmark.frames
    if args.max_new_tokens is None:
        args.max_new_tokens = benchmark.max_new_tokens
        # A reply about scenes repeats an option, which may be long. One baseline writes its map ahead of any reply.
        to_repeat = items if args.benchmark == "synspat" else []
        writes_map = spec.flags.get("baseline") == "cogmap"
        if to_repeat or writes_map:
            room = synspat.reply_tokens(to_repeat, spec.backbone.tokenizer, writes_map)
            args.max_new_tokens = max(benchmark.max_new_tokens, room)
    return spec


def describe_protocol(args: argparse.Namespace, benchmark: Benchmark, backbone: Backbone) -> Json:
    control = None
    if args.blind:
        control = "blind"
    elif args.geometry_control:
        control = f"geometry {args.geometry_control}"
    return {
        "prompt": benchmark.prompt,
        "system": backbone.system or "the chat template's",
        "frames": args.frames or "all",
        "resize": backbone.resize.rule,
        "clips_as": backbone.clips_as,
        "max_new_tokens": args.max_new_tokens,
        "dtype": args.dtype,
        "control": control,
    }


# --- run ---


def plan(items: Sequence[Item], args: argparse.Namespace) -> list[list[Item]]:
    """Units of work: all the questions about one piece of media, or a batch of questions that each have their own.

    They are made before ranks share them out and whatever is done already, so that neither can change a batch.
    """
    if args.no_prefix_reuse:
        return [[item] for item in items]
    by_media = defaultdict(list)
    for item in items:
        by_media[item.id if args.blind else item.media].append(item)

    units = []
    alone = []
    for group in by_media.values():
        is_clip = group[0].media.clip and not args.blind  # a batch of clips would take too much memory
        if len(group) > 1 or is_clip:
            units.append(group)
        else:
            alone += group
    for start in range(0, len(alone), args.batch_size):
        units.append(alone[start : start + args.batch_size])
    return units


def other_scenes(items: Sequence[Item]) -> dict[str, Media]:
    """For --geometry-control other: each scene gets the next one's media."""
    media_of = {item.scene: item.media for item in items}
    if len(media_of) < 2:
        raise UserError("--geometry-control other needs two scenes or more")
    first, *rest = media_of.values()
    return dict(zip(media_of, [*rest, first], strict=True))


@dataclass
class Prepared:
    """A unit of work with its media decoded."""

    items: list[Item]
    samples: list[Sample]  # their prompts
    skipped: dict[str, str]  # id -> why


def prepare(
    backbone: Backbone, fused: bool, args: argparse.Namespace, others: dict[str, Media], unit: list[Item]
) -> Prepared:
    """Runs in a loader worker. `others` has, for each scene, the media whose geometry the control gives it."""

    def show(item: Item) -> Sample:
        media = Media() if args.blind else item.media
        sample = about_media(backbone, media.load(args.frames), media.clip, fused)
        if others:
            sample.geometry_frames = backbone.view(others[item.scene].load(args.frames), video=False)
        return sample

    ready = Prepared([], [], {})
    shown: dict[Media, Sample] = {}
    for item in unit:
        try:
            if item.media not in shown:
                shown[item.media] = show(item)
            prompt = ask_again(backbone, shown[item.media], item.prompt)
            prompt.recurs = False  # a unit has all the questions about its media
            ready.samples.append(prompt)
            ready.items.append(item)
        except (UserError, OSError) as error:
            ready.skipped[item.id] = explain(error)
    return ready


def generate(model: Vlm, ready: Prepared, args: argparse.Namespace) -> list[str]:
    if not ready.samples:
        return []
    if len(ready.samples) > 1 and len({item.media for item in ready.items}) == 1:
        return decoding.generate_shared(model, ready.samples, args.max_new_tokens, args.batch_size)
    return decoding.generate(model, ready.samples, args.max_new_tokens)


def answer(
    model: Vlm,
    units: list[list[Item]],
    others: dict[str, Media],
    stamps: dict[Media, str],
    ledger: Ledger,
    args: argparse.Namespace,
) -> dict[str, str]:
    """Answer and log these units. Returns the items that could not be read, which are never scored."""
    benchmark = BENCHMARKS[args.benchmark]
    load_unit = partial(prepare, model.backbone, model.fusion is not None, args, others)
    skipped: dict[str, str] = {}
    with tqdm(desc="answering", total=sum(map(len, units)), unit="question", disable=ranks.RANK > 0) as progress:
        for ready in feeding.feed(model, load_unit, units, args.workers):
            skipped |= ready.skipped
            for item, text in zip(ready.items, generate(model, ready, args), strict=True):
                reply = re.sub(r"(?s)<think>.*?</think>", "", text).strip()
                if benchmark.one_line:
                    reply = " ".join(reply.split())
                ledger.append(scores.prediction_row(benchmark, item, reply) | {"media": stamps[item.media]})
            progress.update(len(ready.items) + len(ready.skipped))
    return skipped


def is_answered(item: Item, stamps: dict[Media, str], ledger: Ledger) -> bool:
    """Whether it has a prediction, and from the same media as is there now."""
    return item.id in ledger.done and ledger.done[item.id].get("media") in (None, stamps[item.media])


def run(args: argparse.Namespace, device: torch.device) -> None:
    # Read the questions, and look for their media before any weights load.
    benchmark, everything, revision = read_benchmark(args)
    chosen = everything[: args.limit]
    absent = {}
    if not args.blind:
        absent = {media: media.missing() for media in dict.fromkeys(item.media for item in everything)}
    skipped = {item.id: f"{absent[item.media][0]} is missing" for item in chosen if absent.get(item.media)}
    check_skipped(skipped, len(chosen), "questions", args.max_skipped)
    others = {}
    if args.geometry_control == "other":
        others = other_scenes([item for item in everything if not absent[item.media]])

    spec = apply_protocol(args, benchmark, everything)
    inputs = {"model": spec.digest(), "data": fingerprint(chosen)}
    manifest = outputs.claim_together(args.out, "eval.json", cli.record(args, unrecorded=["batch_size"]), inputs)

    # Answer what has no prediction yet.
    ledger = Ledger(args.out / "predictions.jsonl", [item.id for item in chosen])
    units = ranks.my_share(plan([item for item in chosen if item.id not in skipped], args))
    my_media = {item.media for unit in units for item in unit}
    stamps = {media: media.stamp() for media in my_media}
    todo = [unit for unit in units if not all(is_answered(item, stamps, ledger) for item in unit)]
    unreadable = {}
    if todo:
        cache = TensorCache(memory_bytes=0) if args.no_prefix_reuse else TensorCache(args.cache_dir, args.cache_size)
        model = checkpoint.load(spec, device, args.dtype, cache)
        model.zero_geometry = args.geometry_control == "zero"
        unreadable = answer(model, todo, others, stamps, ledger, args)
    unreadable = ranks.merged(unreadable)
    rows = ledger.collect()
    if unreadable:
        skipped |= unreadable
        check_skipped(skipped, len(chosen), "questions", args.max_skipped)

    # Score them all.
    if ranks.RANK == 0:
        predictions = {name: row["prediction"] for name, row in rows.items() if name not in skipped}
        protocol = describe_protocol(args, benchmark, spec.backbone)
        record = manifest | {"protocol": protocol, "revision": revision, "skipped": skipped}
        report(args, record, everything, predictions)


def report(args: argparse.Namespace, record: Json, everything: list[Item], predictions: dict[str, str]) -> None:
    """Write results.json, and print its table."""
    results = record | {"benchmark": args.benchmark, "split": args.split}
    results |= scores.results(args.benchmark, BENCHMARKS[args.benchmark], everything, predictions)
    files.write_json(args.out / "results.json", results)
    print(scores.as_text(results))


# --- score ---


def read_predictions(args: argparse.Namespace, everything: list[Item]) -> dict[str, str]:
    known = {item.id for item in everything}
    predictions = {}
    for row in read_rows([args.predictions]):
        name = row.id()
        if name in predictions:
            raise UserError(f"{row.where}: the id {name!r} is used twice")
        if name not in known and args.split != "debiased":  # the full set's predictions serve for that subset
            raise UserError(f"{row.where}: {args.benchmark} ({args.split}) has no id {name!r}")
        if "prediction" in row.values and row.values["prediction"] is None:  # a reply that scores nothing
            predictions[name] = "(no reply)"
        elif row.values.get("prediction") == "":
            predictions[name] = ""
        else:  # no such key at all is a mistake
            predictions[name] = row.text("prediction")
    return predictions


def score(args: argparse.Namespace) -> None:
    benchmark, everything, revision = read_benchmark(args)
    given = read_predictions(args, everything)
    chosen = [item for item in everything[: args.limit] if item.id in given]
    if not chosen:
        raise UserError(f"{args.predictions} answers none of the questions")
    predictions = {item.id: given[item.id] for item in chosen}
    inputs = {"data": fingerprint(chosen), "predictions": files.digest(predictions)}
    manifest = outputs.claim(args.out, "eval.json", cli.record(args), inputs)

    rows = [scores.prediction_row(benchmark, item, predictions[item.id]) for item in chosen]
    files.write_rows(args.out / "predictions.jsonl", rows)
    protocol = dict.fromkeys(("prompt", "frames", "resize"), "unknown")
    report(args, manifest | {"protocol": protocol, "revision": revision, "skipped": {}}, everything, predictions)


# --- compare ---


def read_results(arms: dict[str, list[Path]]) -> dict[Path, Json]:
    """Every run's results.json. The runs must have answered the same questions, and an arm's by the same protocol."""
    results = {}
    for seeds in arms.values():
        for folder in seeds:
            if not (folder / "results.json").is_file():
                raise UserError(f"{folder} has no results.json; run `evaluate.py run` to the end first")
            results[folder] = files.read_stored(folder / "results.json")

    first_folder, first = next(iter(results.items()))
    for folder, result in results.items():
        for key in ("scorer", "items", "prompts"):
            if key not in result or result[key] != first[key]:
                raise UserError(
                    f"{folder} and {first_folder} differ in their {key}, so their scores cannot be compared"
                )
    for name, seeds in arms.items():
        if any(results[folder]["protocol"] != results[seeds[0]]["protocol"] for folder in seeds):
            raise UserError(f"the runs of {name} differ in their protocol, so they are not seeds of one arm")
    return results


def differing_settings(arms: dict[str, list[Path]], results: dict[Path, Json]) -> dict[str, Json]:
    """For the table: each arm's number of seeds, and the parts of its protocol that not all arms share."""
    protocols = {arm: results[seeds[0]]["protocol"] for arm, seeds in arms.items()}
    settings: dict[str, Json] = {arm: {"seeds": len(seeds)} for arm, seeds in arms.items()}
    for key in dict.fromkeys(key for protocol in protocols.values() for key in protocol):
        if len({str(protocol.get(key)) for protocol in protocols.values()}) > 1:
            for arm, protocol in protocols.items():
                settings[arm][key] = protocol.get(key) or "none"
    return settings


def compare(args: argparse.Namespace) -> None:
    arms = cli.arms(args.arms)
    results = read_results(arms)
    first_folder, first = next(iter(results.items()))
    if first["benchmark"] not in BENCHMARKS:
        raise UserError(f"{first_folder} is a run of the benchmark {first['benchmark']}, which this program lacks")

    # Each run's figures, on the same resamples of the scenes.
    resampled = {}
    for folder, result in results.items():
        logged = json_files.read_rows(folder / "predictions.jsonl")
        rows = [row for _, row in logged if row["id"] not in result["skipped"]]
        scenes = len({row["scene"] for row in rows})
        values = [row["score"] for row in rows]
        resampled[folder] = scores.figures(BENCHMARKS[first["benchmark"]], rows, values, stats.resamples(scenes))

    # Each arm's mean over its seeds, and its paired difference from the first arm.
    first_seeds = next(iter(arms.values()))
    summary: dict[str, Json] = {}
    for arm, seeds in arms.items():
        summary[arm] = {}
        for name in resampled[first_folder]:
            ours = np.stack([resampled[folder][name] for folder in seeds])  # (seeds, draws)
            theirs = np.stack([resampled[folder][name] for folder in first_seeds])
            summary[arm][name] = stats.interval(ours.mean(0), scenes) | {
                "two_se": stats.over_seeds(ours[:, 0])["two_se"],
                "difference": stats.paired(ours, theirs, scenes),
            }

    content = files.digest(list(arms), *(folder / "predictions.jsonl" for folder in results))
    args.out = args.out or first_folder.resolve().parent / f"compare-{content[:8]}"
    manifest = outputs.claim(args.out, "compare.json", cli.record(args), {"arms": content})
    compared = {"benchmark": first["benchmark"], "scenes": scenes, "arms": summary}
    files.write_json(args.out / "comparison.json", manifest | compared)
    name = f"{first['benchmark']} (partial)" if first["partial"] else first["benchmark"]
    title = f"{name}: {first['count']} items in {scenes} scenes"
    comparison(args.out, title, summary, differing_settings(arms, results))


# --- ask ---


def ask(args: argparse.Namespace, device: torch.device) -> None:
    for path in args.media:
        if not path.exists():  # found out ahead of the weights
            raise UserError(f"{path} does not exist")
    model = topofuse.load(
        args.model, device, args.dtype, args.resize, args.cache_dir, clips_as=args.clips_as, cache_size=args.cache_size
    )
    replies = model.ask(args.media, args.questions, args.frames, args.max_new_tokens)
    exchanges = [f"Q: {question}\nA: {reply}" for question, reply in zip(args.questions, replies, strict=True)]
    ranks.say("\n\n".join(exchanges))


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.command == "score":
        score(args)
    elif args.command == "compare":
        compare(args)
    else:
        with ranks.joined(args.device) as device:
            args.dtype = pick_dtype(args.dtype, device)
            if args.command == "run":
                run(args, device)
            else:
                ask(args, device)


if __name__ == "__main__":
    cli.run(main)
