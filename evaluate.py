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
from topofuse.benchmarks import BENCHMARKS, Benchmark
from topofuse.media.references import user_media

# --- Settings ---


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run, score, compare, ask = (
        commands.add_parser(name, description=purpose, help=purpose)
        for name, purpose in (
            ("run", "answer a benchmark's questions and score them"),
            ("score", "score a file of predictions"),
            ("compare", "paired differences from the first run"),
            ("ask", "answer questions about your own media"),
        )
    )
    for add in (run.add_argument, score.add_argument):
        add("--benchmark", choices=BENCHMARKS, required=True, help="synspat is rendered scenes; custom is your JSONL")
        add("--data", type=Path, help="the folder as the hub publishes it, or your file (default: download it)")
        add(
            "--split", help="; ".join(f"{name}: {'|'.join(b.splits)}" for name, b in BENCHMARKS.items() if b.splits[1:])
        )
        add("--limit", type=cli.number(int, 1), help="keep the first N questions (default: all)")
        add("--out", type=Path, required=True, help="folder to write")
    score.add_argument("--predictions", type=Path, required=True, help=".jsonl or .json rows with id and prediction")

    for command in (run, ask):
        cli.add_model_flags(command, default_resize="the protocol's", default_frames="32; for synspat, all")
        command.add_argument("--seed", type=cli.number(int, 0), default=0, help="recorded only; decoding is greedy")
    add = run.add_argument
    add("--max-new-tokens", type=cli.number(int, 1), help="longest reply (default: the benchmark's)")
    add("--batch-size", type=cli.number(int, 1), default=8, help="questions per forward pass, on each rank")
    add("--no-prefix-reuse", action="store_true", help="the plain path: every question alone, from the pixels")
    add("--blind", action="store_true", help="control: send no images")
    add("--geometry-control", choices=["zero", "other"], help="control: zero features, or another scene's")
    add("--workers", type=cli.number(int, 0), default=2, help="processes per rank that decode media ahead of the model")
    cli.add_max_skipped(add)

    add = ask.add_argument
    add("questions", nargs="+", metavar="QUESTION")
    add("--media", type=Path, action="append", required=True, help="a video, frame folder or image; repeat for images")
    add("--max-new-tokens", type=cli.number(int, 1), default=128, help="longest reply")

    add = compare.add_argument
    add("arms", nargs="+", metavar="EVAL", help="a folder, or NAME=FOLDER,FOLDER,... for the seeds of one arm")
    add("--out", type=Path, help="folder to write (default: a new one beside the first run)")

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
    parse_args()  # answers --help, or a wrong flag, ahead of the slow imports

import numpy as np
import torch
from tqdm import tqdm

from topofuse.backbones.base import Backbone
from topofuse.benchmarks.base import Item
from topofuse.benchmarks.rows import read_rows
from topofuse.common import files, json_files, ranks
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.weights import download
from topofuse.data import answers, conversations
from topofuse.media.references import Media
from topofuse.model import decoding
from topofuse.model.cache import Store
from topofuse.model.checkpoint import Source, open_source
from topofuse.model.inputs import Sample, about_clip, about_images, ask_again, conversation
from topofuse.model.vlm import Vlm, settle_dtype
from topofuse.reports import stats, tables
from topofuse.reports.comparison import comparison
from topofuse.runs import loader, outputs
from topofuse.runs.ledger import Ledger, check_skipped


def read_benchmark(args: argparse.Namespace) -> tuple[Benchmark, list[Item], str | None]:
    """All its items, and the revision that was downloaded if there is no --data."""
    benchmark = BENCHMARKS[args.benchmark]
    if args.data or not benchmark.hub_id:
        return benchmark, benchmarks.read(benchmark, args.data, args.split), None
    wanted = benchmark.tables + benchmark.media * (args.command == "run" and not args.blind)
    root = download(benchmark.hub_id, None, list(wanted), "dataset")
    return benchmark, benchmarks.read(benchmark, root, args.split), root.name


def fingerprint(chosen: Sequence[Item]) -> str:
    return files.digest([(item.id, item.task, item.scene, item.prompt, item.answer, item.labels) for item in chosen])


# --- Answering ---


def open_model(args: argparse.Namespace, benchmark: Benchmark) -> Source:
    """A public benchmark sets how frames enter, and the resize too unless the model was trained with one."""
    source = open_source(args.model, args.resize, args.clips_as or ("images" if benchmark.hub_id else None))
    backbone = source.backbone
    trained_with_one = source.tuned_from and backbone.resize.rule != "native"
    if benchmark.hub_id and backbone.token_side > 1 and not args.resize and not trained_with_one:
        limited = f"area:{4 * backbone.token_side**2}-{benchmark.max_pixels}"
        backbone.set_resize(limited if benchmark.max_pixels else backbone.evaluation_resize)
    if benchmark.hub_id:
        backbone.system = benchmark.system
    if args.geometry_control and not source.fusion:
        raise UserError(f"--geometry-control needs a fused model, and {args.model} is not one")
    args.frames = args.frames or benchmark.frames
    args.max_new_tokens = args.max_new_tokens or max(benchmark.max_new_tokens, answers.reply_tokens(source.baseline))
    return source


def plan(chosen: Sequence[Item], args: argparse.Namespace) -> list[list[Item]]:
    """Units of work: all the questions about one piece of media, or a batch of questions that each have their own.

    They are made before ranks share them out and whatever is done already, so that neither can change a batch.
    """
    if args.no_prefix_reuse:
        return [[item] for item in chosen]
    by_media = defaultdict(list)
    for item in chosen:
        by_media[item.id if args.blind else item.media].append(item)
    shared = [group for group in by_media.values() if len(group) > 1 or (group[0].media.clip and not args.blind)]
    taken = {group[0].id for group in shared}
    alone = [group[0] for group in by_media.values() if group[0].id not in taken]
    return shared + [alone[i : i + args.batch_size] for i in range(0, len(alone), args.batch_size)]


@dataclass
class Prepared:
    asked: list[tuple[Item, Sample]]
    skipped: dict[str, str]  # id -> why


def about(backbone: Backbone, fused: bool, shown: Media, frames: int | None) -> Sample:
    """The media as the model will see it, ready for `ask_again`. Only a clip can enter as a video."""
    images = shown.load(frames)
    if shown.clip:
        return about_clip(backbone, images, "")
    if not fused and len({image.size for image in images}) > 1:
        return about_images(backbone, images)
    return conversation(backbone, [(conversations.IMAGE * len(images), None)], images)


def prepare(
    backbone: Backbone, fused: bool, args: argparse.Namespace, others: dict[str, Media], unit: list[Item]
) -> Prepared:
    """Runs in a loader worker. `others` has, for each scene, the media whose geometry the control gives it."""
    ready, seen = Prepared([], {}), {}
    for item in unit:
        try:
            if item.media not in seen:
                seen[item.media] = about(backbone, fused, Media() if args.blind else item.media, args.frames)
                if others:
                    seen[item.media].geometry_frames = backbone.view(others[item.scene].load(args.frames), False)
            ready.asked.append((item, ask_again(backbone, seen[item.media], item.prompt)))
        except (UserError, OSError) as error:
            ready.skipped[item.id] = str(error)
    return ready


def answer(
    source: Source, units: list[list[Item]], others: dict[str, Media], ledger: Ledger, args: argparse.Namespace,
    device: torch.device,
) -> dict[str, str]:  # fmt: skip
    """Answer and log these units. Returns the items that could not be read, which are never scored."""
    model = Vlm(source, device, args.dtype, Store.of(args, plain=args.no_prefix_reuse))
    model.zero_geometry = args.geometry_control == "zero"
    benchmark = BENCHMARKS[args.benchmark]
    skipped: dict[str, str] = {}
    with tqdm(None, "answering", sum(map(len, units)), unit="question", disable=ranks.RANK > 0) as progress:
        for ready in loader.ahead(
            partial(prepare, source.backbone, bool(source.fusion), args, others), units, args.workers
        ):
            skipped |= ready.skipped
            prompts = [sample for _, sample in ready.asked]
            if len(prompts) > 1 and len({item.media for item, _ in ready.asked}) == 1:
                texts = decoding.generate_shared(model, prompts, args.max_new_tokens, args.batch_size)
            else:
                texts = decoding.generate(model, prompts, args.max_new_tokens) if prompts else []
            for (item, _), text in zip(ready.asked, texts, strict=True):
                reply = re.sub(r"(?s)<think>.*?</think>", "", text).strip()
                reply = " ".join(reply.split()) if benchmark.one_line else reply
                ledger.append(scored(benchmark, item, reply) | {"media": item.media.stamp()})
            progress.update(len(prompts) + len(ready.skipped))
    return skipped


def run(args: argparse.Namespace, device: torch.device) -> None:
    benchmark, everything, revision = read_benchmark(args)
    chosen = everything[: args.limit]
    absent = {shown: shown.missing() for shown in dict.fromkeys(item.media for item in everything) if not args.blind}
    skipped = {item.id: f"{absent[item.media][0]} is missing" for item in chosen if absent.get(item.media)}
    check_skipped(skipped, len(chosen), "questions", args.max_skipped)
    others = {}
    if args.geometry_control == "other":  # each scene gets the next one's
        scenes = {item.scene: item.media for item in everything if not absent[item.media]}
        if len(scenes) < 2:
            raise UserError("--geometry-control other needs two scenes or more")
        others = dict(zip(scenes, [*scenes.values()][1:] + [*scenes.values()][:1], strict=True))
    source = open_model(args, benchmark)
    manifest = outputs.claim_together(
        "eval.json", args, {"model": source.digest(), "data": fingerprint(chosen)}, ["batch_size"]
    )

    ledger = Ledger(args.out / "predictions.jsonl", [item.id for item in chosen])

    def is_done(item: Item) -> bool:  # and from the same media as is there now
        return item.id in ledger.done and ledger.done[item.id].get("media") in (None, item.media.stamp())

    units = plan([item for item in chosen if item.id not in skipped], args)[ranks.RANK :: ranks.WORLD]
    todo = [unit for unit in units if not all(map(is_done, unit))]
    unreadable = ranks.merged(answer(source, todo, others, ledger, args, device) if todo else {})
    rows = ledger.collect()
    check_skipped(unreadable and skipped | unreadable, len(chosen), "questions", args.max_skipped)
    if ranks.RANK == 0:
        backbone, skipped = source.backbone, skipped | unreadable
        protocol = {
            "prompt": benchmark.prompt, "system": backbone.system or "the chat template's",
            "frames": args.frames or "all",
            "resize": backbone.resize.rule, "clips_as": backbone.clips_as, "max_new_tokens": args.max_new_tokens,
            "dtype": args.dtype,
            "control": "blind" if args.blind else args.geometry_control and f"geometry {args.geometry_control}",
        }  # fmt: skip
        answered = {name: row["prediction"] for name, row in rows.items() if name not in skipped}
        report(args, manifest | {"protocol": protocol, "revision": revision, "skipped": skipped}, everything, answered)


def ask(args: argparse.Namespace, device: torch.device) -> None:
    source = open_source(args.model, args.resize, args.clips_as)
    seen = about(source.backbone, bool(source.fusion), user_media(args.media), args.frames or 32)
    prompts = [ask_again(source.backbone, seen, question) for question in args.questions]
    texts = decoding.generate_shared(Vlm(source, device, args.dtype, Store.of(args)), prompts, args.max_new_tokens)
    ranks.say("\n\n".join(f"Q: {question}\nA: {text}" for question, text in zip(args.questions, texts, strict=True)))


# --- Scoring ---


def scored(benchmark: Benchmark, item: Item, reply: str) -> Json:
    """A row of predictions.jsonl. It has all that `compare` needs, so that the benchmark's files are not."""
    score, parsed = benchmark.score(item, reply)
    groups = {"task": item.task, "scene": item.scene, "labels": item.labels}
    return {"id": item.id, "prediction": reply, "score": score, "parsed": parsed} | groups


def figures(
    benchmark: Benchmark, rows: Sequence[Json], values: Sequence[float], draws: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """The benchmark's averages and then each task's, from 0 to 100: on each draw of scenes, or as they are."""
    scenes, scores = [row["scene"] for row in rows], 100 * np.array(values, float)
    weights = np.ones((1, len(set(scenes)))) if draws is None else draws

    def mean(label: str) -> np.ndarray:
        has = np.array([label in (benchmarks.EVERYTHING, row["task"], *row["labels"]) for row in rows])
        return stats.quotients(stats.tally(scenes, scores, has), weights)

    averages = benchmark.average(mean)
    tasks = {task: mean(task) for task in sorted({row["task"] for row in rows})}
    if clash := averages.keys() & tasks.keys():
        raise UserError(f"a task cannot be called {clash.pop()!r}, which is the name of an average")
    return {name: value for name, value in (averages | tasks).items() if name == "overall" or np.isfinite(value[0])}


def report(args: argparse.Namespace, record: Json, everything: list[Item], predictions: dict[str, str]) -> None:
    benchmark, answered = BENCHMARKS[args.benchmark], [item for item in everything if item.id in predictions]
    rows = [scored(benchmark, item, predictions[item.id]) for item in answered]
    columns = {
        "score": [row["score"] for row in rows],
        "lenient": [benchmark.lenient(item, predictions[item.id])[0] for item in answered],
        "chance": benchmarks.chance(answered),
    }
    by_column = {column: figures(benchmark, rows, values) for column, values in columns.items()}
    table = {
        name: {column: stats.finite(by_column[column][name][0]) for column in columns} for name in by_column["score"]
    }
    tasks = {row["task"] for row in rows}
    for name in ("overall", *tasks):
        parsed = [row["parsed"] for row in rows if name in ("overall", row["task"])]
        table[name] |= {"count": len(parsed), "unparsed_share": 1 - sum(parsed) / len(parsed)}

    total, partial_run = table["overall"], len(answered) < len(everything)
    record |= {"benchmark": args.benchmark, "split": args.split, "partial": partial_run, "overall": total["score"]}
    record |= {key: value for key, value in total.items() if key != "score"} | {
        "of": len(everything), "averaging": benchmark.averaging, "scorer": f"{args.benchmark}/{benchmark.version}",
        "items": files.digest(sorted((item.id, item.answer, item.scene, item.labels) for item in answered)),
        "prompts": files.digest(sorted((item.id, item.prompt) for item in answered)),
        "averages": {name: row for name, row in table.items() if name not in {"overall", *tasks}},
        "tasks": {name: row for name, row in table.items() if name in tasks},
    }  # fmt: skip
    files.write_json(args.out / "results.json", record)
    lines: list[list[object]] = [[args.benchmark, *columns, "unparsed", "items"]]
    for name, row in table.items():
        counts = [f"{row['unparsed_share']:.0%}", row["count"]] if "count" in row else ["", ""]
        lines.append(
            [name, *(row[column] if row[column] is None else f"{row[column]:.1f}" for column in columns), *counts]
        )
    print(f"{tables.text_table(lines)}\noverall is the {benchmark.averaging}.")
    if partial_run:
        print(f"PARTIAL: {len(answered)} of the benchmark's {len(everything)} items.")


def score(args: argparse.Namespace) -> None:
    benchmark, everything, revision = read_benchmark(args)
    known, predictions = {item.id for item in everything}, {}
    for row in read_rows([args.predictions]):
        name = row.id()
        if name in predictions:
            raise UserError(f"{row.where}: the id {name!r} is used twice")
        if name not in known and args.split != "debiased":  # the full set's predictions serve for that subset
            raise UserError(f"{row.where}: {args.benchmark} ({args.split}) has no id {name!r}")
        given = row.values.get("prediction", [])  # null is a reply that scores nothing; no key at all is a mistake
        predictions[name] = "(no reply)" if given is None else "" if given == "" else row.text("prediction")
    chosen = [item for item in everything[: args.limit] if item.id in predictions]
    if not chosen:
        raise UserError(f"{args.predictions} answers none of the questions")
    predictions = {item.id: predictions[item.id] for item in chosen}
    manifest = outputs.claim("eval.json", args, {"data": fingerprint(chosen), "predictions": files.digest(predictions)})
    files.write_rows(args.out / "predictions.jsonl", (scored(benchmark, item, predictions[item.id]) for item in chosen))
    protocol = dict.fromkeys(("prompt", "frames", "resize"), "unknown")
    report(args, manifest | {"protocol": protocol, "revision": revision, "skipped": {}}, everything, predictions)


# --- Comparing ---


def compare(args: argparse.Namespace) -> None:
    arms, results = cli.arms(args.arms), {}
    for folder in (folder for seeds in arms.values() for folder in seeds):
        if not (folder / "results.json").is_file():
            raise UserError(f"{folder} has no results.json; run `evaluate.py run` to the end first")
        results[folder] = files.read_stored(folder / "results.json")
    (first_folder, first), *_ = results.items()
    for folder, result in results.items():
        for key in ("scorer", "items", "prompts"):
            if key not in result or result[key] != first[key]:
                raise UserError(
                    f"{folder} and {first_folder} differ in their {key}, so their scores cannot be compared"
                )
    for name, seeds in arms.items():
        if any(results[folder]["protocol"] != results[seeds[0]]["protocol"] for folder in seeds):
            raise UserError(f"the runs of {name} differ in their protocol, so they are not seeds of one arm")

    benchmark, values = BENCHMARKS[first["benchmark"]], {}
    for folder, result in results.items():
        rows = [
            row for _, row in json_files.read_rows(folder / "predictions.jsonl") if row["id"] not in result["skipped"]
        ]
        scenes = len({row["scene"] for row in rows})
        values[folder] = figures(benchmark, rows, [row["score"] for row in rows], stats.resamples(scenes))
    names = list(values[first_folder])
    summary: dict[str, Json] = {}
    for arm, seeds in arms.items():
        summary[arm] = {}
        for name in names:
            ours, theirs = (np.stack([values[f][name] for f in group]) for group in (seeds, next(iter(arms.values()))))
            two_se = stats.over_seeds(ours[:, 0])["two_se"]
            summary[arm][name] = stats.interval(ours.mean(0), scenes) | {
                "two_se": two_se,
                "difference": stats.paired(ours, theirs, scenes),
            }
    content = files.digest(list(arms), *(folder / "predictions.jsonl" for folder in results))
    args.out = args.out or first_folder.resolve().parent / f"compare-{content[:8]}"
    manifest = outputs.claim("compare.json", args, {"arms": content})
    files.write_json(
        args.out / "comparison.json", manifest | {"benchmark": first["benchmark"], "scenes": scenes, "arms": summary}
    )

    protocols = {arm: results[seeds[0]]["protocol"] for arm, seeds in arms.items()}
    keys = dict.fromkeys(key for protocol in protocols.values() for key in protocol)
    differing = [key for key in keys if len({str(protocol.get(key)) for protocol in protocols.values()}) > 1]
    settings = {
        arm: {"seeds": len(arms[arm])} | {key: protocol.get(key) or "none" for key in differing}
        for arm, protocol in protocols.items()
    }
    title = f"{first['benchmark']}{' (partial)' * first['partial']}: {first['count']} items in {scenes} scenes"
    comparison(args.out, title, summary, settings)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.command in ("score", "compare"):
        return (score if args.command == "score" else compare)(args)
    with ranks.joined(args.device) as device:
        settle_dtype(args, device)
        (run if args.command == "run" else ask)(args, device)


if __name__ == "__main__":
    cli.run(main)
