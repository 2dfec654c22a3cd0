"""Score a model on spatial benchmarks, by their official protocols.

run      answer a benchmark's questions with greedy decoding. A scene is decoded, encoded and passed through the
         decoder once, however many questions it has. Writes predictions.jsonl as answers come, and at the end
         results.json and index.html, a page of the items. The same command again resumes, and under torchrun the
         ranks take whole scenes.
score    score anyone's predictions, or a sample log of lmms-eval; needs no model and no media
compare  a table and a plot of several runs, with paired intervals, and a page of the answers that changed
ask      put your own questions about a clip or some images

    torchrun --nproc-per-node 8 evaluate.py run --model out/run --benchmark vsibench --out out/vsibench
    python evaluate.py run --model HuggingFaceTB/SmolVLM-256M-Instruct --benchmark synspat --data data/small \\
        --out out/eval --limit 10
"""

import argparse
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from topofuse import benchmarks, cli
from topofuse.benchmarks import BENCHMARKS
from topofuse.common.code import run_file

# --- Settings ---


def add_benchmark_flags(add: cli.AddFlag) -> None:
    known = ", ".join(BENCHMARKS)
    add(
        "--benchmark",
        required=True,
        help=f"{known}, or one from --code. synspat is a folder of scenes; custom is a file",
    )
    add("--data", type=Path, help="the folder as the hub publishes it, or your own (default: download it)")
    cli.add_columns_flag(add)
    choices = [f"{name}: {'|'.join(entry.splits)}" for name, entry in BENCHMARKS.items() if len(entry.splits) > 1]
    add("--split", help="; ".join(choices))
    add("--limit", type=cli.POSITIVE, help="keep the first N questions (default: all)")
    add("--out", type=Path, required=True, help="folder to write")


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, manifest: str | None, model: bool = False) -> cli.Parser:
        sub = commands.add_parser(name, description=purpose, help=purpose, manifest=manifest)
        if model:
            controls = ["none", "other", "zero"]
            cli.add_model_flags(sub, "the protocol's", "32; for synspat, all", controls=controls, stock=True)
            sub.add_argument("--seed", type=cli.COUNT, default=0, help="recorded only; decoding is greedy")
            sub.no_effect("--seed", "on greedy decoding", lambda args: True)
        else:
            cli.add_code_flag(sub.add_argument)
        return sub

    run = command("run", "answer a benchmark's questions and score them", "eval.json", model=True)
    add = run.add_argument
    add_benchmark_flags(add)
    add("--max-new-tokens", type=cli.POSITIVE, help="longest reply (default: the benchmark's)")
    add(
        "--batch-size",
        type=cli.POSITIVE,
        help="questions per forward pass, on each rank (default: 8; of one clip, up to 32)",
    )
    add("--no-prefix-reuse", action="store_true", help="the plain path: every question alone, from the pixels")
    add("--allow-seen", action="store_true", help="also score places that the model trained on")
    add("--blind", action="store_true", help="control: send no images")
    add("--workers", type=cli.COUNT, default=2, help="processes per rank that decode media ahead of the model")
    cli.add_max_skipped(add)
    run.no_effect("--frames --resize --clips-as --cache-dir --cache-size", "with --blind", lambda args: args.blind)
    run.no_effect("--cache-dir --cache-size --batch-size", "with --no-prefix-reuse", lambda args: args.no_prefix_reuse)

    add = command("score", "score a file of predictions", "eval.json").add_argument
    add_benchmark_flags(add)
    add("--predictions", type=Path, required=True, help="rows with id and prediction, or a sample log of lmms-eval")

    add = command("compare", "paired differences from the first run", "compare.json").add_argument
    add("arms", nargs="+", metavar="EVAL", help="a folder, or NAME=FOLDER,FOLDER,... for the seeds of one arm")
    add("--out", type=Path, help="folder to write (default: a new one beside the first run)")

    add = command("ask", "answer questions about your own media", None, model=True).add_argument
    add("questions", nargs="+", metavar="QUESTION")
    add("--media", type=Path, action="append", required=True, help="a video, frame folder or image; repeat for images")
    add("--max-new-tokens", type=cli.POSITIVE, default=128, help="longest reply")

    args = parser.parse_args(argv)
    for path in args.code:
        run_file(path)
    if args.command in ("run", "score"):
        if args.benchmark not in BENCHMARKS:
            parser.error(f"--benchmark must be one of {', '.join(BENCHMARKS)} or from --code, not {args.benchmark!r}")
        benchmark = BENCHMARKS[args.benchmark]
        args.split = args.split or benchmark.splits[0]
        if args.split not in benchmark.splits:
            parser.error(f"--split: {args.benchmark} has {', '.join(benchmark.splits)}")
        if not args.data and not benchmark.hub_id:
            parser.error(f"--benchmark {args.benchmark} needs --data")
        if args.columns and args.benchmark != "custom":
            parser.error("--columns is for --benchmark custom")
    if (
        args.command == "run"
        and args.blind
        and args.geometry_control not in (None, "none")
        and cli.typed(args, "--geometry-control")
    ):
        parser.error("--blind leaves no geometry for --geometry-control")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)  # answers --help, or a wrong flag, ahead of the slow ones

import numpy as np
import torch
from tqdm import tqdm

import topofuse
from topofuse.backbones.base import Backbone
from topofuse.benchmarks import custom, lmms_logs, synspat
from topofuse.benchmarks.base import Benchmark
from topofuse.benchmarks.item import Item
from topofuse.benchmarks.rows import read_rows
from topofuse.cache import feeding
from topofuse.cache.store import TensorCache
from topofuse.common import fields, files, migrations, outputs, ranks
from topofuse.common.devices import pick_dtype
from topofuse.common.errors import UserError, explain, warn
from topofuse.common.json_files import Json
from topofuse.common.outputs import Ledger, check_skipped
from topofuse.common.weights import download
from topofuse.data import answers, points, seen
from topofuse.data.dialogues import IMAGE
from topofuse.data.other_scenes import OtherScenes
from topofuse.data.scenes import by_clip, read_questions
from topofuse.media.references import DIGEST_LENGTH, Media, local_path, user_media
from topofuse.model import checkpoint, decoding
from topofuse.model.inputs import Sample, about_media, ask_again, changed_since_format_1, talk_again, views_of
from topofuse.model.spec import ModelSpec
from topofuse.model.vlm import Vlm
from topofuse.reports import item_pages, scores, stats

# --- The benchmark and its protocol ---


def read_benchmark(args: argparse.Namespace) -> tuple[Benchmark, list[Item], str | None]:
    """All its items, and the revision that was downloaded if there is no --data."""
    benchmark = BENCHMARKS[args.benchmark]
    if args.columns:
        benchmark = replace(benchmark, read=partial(custom.read_custom, columns=fields.parse_columns(args.columns)))
    if args.data or not benchmark.hub_id:
        return benchmark, benchmarks.read(benchmark, args.data, args.split), None
    wanted = list(benchmark.tables)
    if args.command == "run" and not args.blind:
        wanted += benchmark.media
    root = download(benchmark.hub_id, None, wanted, "dataset")
    return benchmark, benchmarks.read(benchmark, root, args.split), root.name


def fingerprint(items: Sequence[Item]) -> str:
    described = []
    for item in items:
        optional = (*item.also_right, *(item.media.span or ()))
        described.append((item.id, item.task, item.scene, item.prompt, item.answer, item.labels, *optional))
    return files.digest(described)


def apply_protocol(args: argparse.Namespace, benchmark: Benchmark, items: Sequence[Item]) -> ModelSpec:
    """Find the model, and fill in from the benchmark whatever the flags leave open."""
    spec = checkpoint.find_for(benchmark, args)
    if spec.backbone.needs_depth and not args.blind:
        points.check_any((file.path for item in items for file in item.media.files), f"the benchmark {args.benchmark}")

    if not args.blind and not any(item.media.clip for item in items):
        cli.no_effect(args, "--frames --clips-as", "on images, which are all shown")
    args.frames = args.frames or benchmark.frames
    if args.max_new_tokens is None:
        args.max_new_tokens = benchmark.max_new_tokens
        # A reply may repeat a long answer or option. One baseline writes its map ahead of any reply.
        to_repeat = items if args.benchmark in ("synspat", "custom") else []
        if to_repeat or spec.writes_map:
            room = synspat.reply_tokens(to_repeat, spec.backbone.tokenizer, spec.writes_map)
            args.max_new_tokens = max(benchmark.max_new_tokens, room)
    return spec


def describe_protocol(args: argparse.Namespace, benchmark: Benchmark, backbone: Backbone) -> Json:
    control = None
    if args.blind:
        control = "blind"
    elif args.geometry_control != "none":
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

NO_MEDIA = "it has no 'media', 'image' or 'video'; name the column with --columns, or ask with --blind"
UNSEEN: Json = dict.fromkeys(("media_digest", "picture", "visual_tokens", "view_digest"))


def plan(items: Sequence[Item], args: argparse.Namespace) -> list[list[Item]]:
    """Units of work: all the questions about one piece of media, or a batch of questions that each have their own.

    They are made before ranks share them out and whatever is done already, so that neither can change a batch.
    """
    if args.no_prefix_reuse:
        return [[item] for item in items]
    by_media = defaultdict(list)
    for item in items:
        has_own_prefix = args.blind or IMAGE in item.prompt
        by_media[item.id if has_own_prefix else item.media].append(item)

    units = []
    alone = []
    for group in by_media.values():
        is_clip = group[0].media.clip and not args.blind  # a batch of clips would take too much memory
        if len(group) > 1 or is_clip:
            units.append(group)
        else:
            alone += group
    size = args.batch_size or decoding.UNRELATED
    for start in range(0, len(alone), size):
        units.append(alone[start : start + size])
    return units


def other_scenes(items: Sequence[Item]) -> OtherScenes[Item]:
    """For --geometry-control other. Media is tied to other media by a place, a scene or a file that they share."""
    root = os.path.commonpath([file.path.absolute() for item in items for file in item.media.files] or [Path.cwd()])
    names: dict[Media, set[str]] = defaultdict(set)
    for item in items:
        names[item.media] |= {item.scene, item.location}
        names[item.media] |= {f"{os.path.relpath(str(file), root)} {item.media.cell}" for file in item.media.files}
    distinct = {item.media: item for item in items}
    return OtherScenes(list(distinct.values()), partial(names_of, names), seed=0).checked()


def names_of(names: dict[Media, set[str]], item: Item) -> list[str]:
    return sorted(names[item.media])


def digest_of(media: Media, with_depth: bool) -> str:
    """What a prediction records of its media's content, and of the depth beside it if the model reads that."""
    try:
        return media.digest() + (points.digest(file.path for file in media.files) if with_depth else "")
    except (UserError, OSError):  # it cannot be loaded either, and is then skipped with the reason
        return "unreadable"


@dataclass
class Prepared:
    """A unit of work with its media decoded."""

    items: list[Item]
    samples: list[Sample]  # their prompts
    skipped: dict[str, str]  # id -> why
    seen: dict[Media, Json]  # what a prediction records of the views


def record_views(out: Path, media_digest: str | None, sample: Sample) -> Json:
    """Write the thumbnail of what the model sees, and return a prediction's fields about it."""
    tokens = int(sample.visual.sum())
    if not media_digest:
        return UNSEEN | {"visual_tokens": tokens}
    item_pages.write(out, media_digest, sample.frames)
    view = files.digest(sample.pixels, tokens, sample.layout.video, sample.layout.times)
    return {
        "media_digest": media_digest,
        "picture": item_pages.thumbnail_name(media_digest),
        "visual_tokens": tokens,
        "view_digest": view[:DIGEST_LENGTH],
    }


def put_question(backbone: Backbone, shown: Sample, item: Item) -> Sample:
    """The media goes in front, or where the question's marks are. In a blind run the marks stand for nothing."""
    if IMAGE not in item.prompt:
        return ask_again(backbone, shown, item.prompt)
    placeholders = 1 if shown.layout.video else shown.layout.frames
    each = IMAGE * (placeholders // item.prompt.count(IMAGE))
    text = item.prompt.replace(IMAGE + "\n", IMAGE)  # as training has it
    return talk_again(backbone, shown, [(text.replace(IMAGE, each), None)])


def prepare(
    backbone: Backbone,
    args: argparse.Namespace,
    others: OtherScenes[Item] | None,
    digests: dict[Media, str | None],
    unit: list[Item],
) -> Prepared:
    """Runs in a loader worker. `others` is for the control that gives the encoder another scene."""
    ready = Prepared([], [], {}, {})

    def show(item: Item) -> Sample:
        media = Media() if args.blind else item.media
        sample = about_media(backbone, media.load(args.frames), media.clip)
        if others:
            sample.geometry_frames = others.load(item, lambda other: views_of(backbone, other.media.load(args.frames)))
        return sample

    shown: dict[Media, Sample] = {}
    for item in unit:
        try:
            if item.media not in shown:
                shown[item.media] = show(item)
            prompt = put_question(backbone, shown[item.media], item)
        except (UserError, OSError) as error:
            ready.skipped[item.id] = explain(error)
            continue
        prompt.recurs = False  # a unit has all the questions about its media
        ready.samples.append(prompt)
        ready.items.append(item)

        # A disk that is too full for the thumbnail is no fault of the item's, so it ends the run.
        if item.media not in ready.seen:
            ready.seen[item.media] = record_views(args.out, digests[item.media], prompt)
    return ready


def generate(model: Vlm, ready: Prepared, args: argparse.Namespace) -> list[str]:
    if not ready.samples:
        return []
    media_comes_first = not any(IMAGE in item.prompt for item in ready.items)
    if len(ready.samples) > 1 and len({item.media for item in ready.items}) == 1 and media_comes_first:
        return decoding.generate_shared(model, ready.samples, args.max_new_tokens, args.batch_size)
    return decoding.generate(model, ready.samples, args.max_new_tokens)


def scored_row(benchmark: Benchmark, item: Item, text: str, writes_map: bool) -> Json:
    """A row of predictions.jsonl. No scorer sees the model's reasoning, or the map that one baseline writes."""
    reply = answers.final_reply(text, writes_map)
    if benchmark.one_line:
        reply = " ".join(reply.split())
    row = scores.prediction_row(benchmark, item, reply)
    if writes_map and (places := answers.MAP_LINE.findall(text)):
        row["map"] = "\n".join(places)
    return row


def answer(
    model: Vlm,
    units: list[list[Item]],
    others: OtherScenes[Item] | None,
    digests: dict[Media, str | None],
    ledger: Ledger,
    args: argparse.Namespace,
) -> dict[str, str]:
    """Answer and log these units. Returns the items that could not be read, which are never scored."""
    benchmark = BENCHMARKS[args.benchmark]
    load_unit = partial(prepare, model.backbone, args, others, digests)
    skipped: dict[str, str] = {}
    with tqdm(desc="answering", total=sum(map(len, units)), unit="question", disable=ranks.RANK > 0) as progress:
        for ready in feeding.feed(model, load_unit, units, args.workers):
            skipped |= ready.skipped
            for item, text in zip(ready.items, generate(model, ready, args), strict=True):
                row = scored_row(benchmark, item, text, model.spec.writes_map)
                ledger.append(row | ready.seen[item.media])
            progress.update(len(ready.items) + len(ready.skipped))
    return skipped


def is_answered(item: Item, digest: str | None, ledger: Ledger) -> bool:
    """Whether it has a prediction, from the same media as is there now. A blind run has no digest."""
    row = ledger.done.get(item.id)
    if row is None or digest is None:
        return row is not None
    if str(row["media_digest"]).startswith("sizes:"):  # all that a migrated row may have, ahead of its depth's digest
        digest = f"sizes:{item.media.stamp()}{digest[DIGEST_LENGTH:]}"
    return row["media_digest"] == digest


def now_read_otherwise(spec: ModelSpec, items: Sequence[Item], args: argparse.Namespace) -> str | None:
    """Why an evaluation of format 1 would not go on as it began, if it would not."""
    if args.blind:
        return None
    if spec.geometry_control == "other":
        return "the control now chooses other scenes"
    for media, item in {item.media: item for item in items}.items():
        count = args.frames if media.is_sampled else None
        video = media.clip and spec.backbone.clips_as == "video"
        squashed = media.clip or spec.fusion is not None
        try:
            reason = changed_since_format_1(spec.backbone, media.open(), count, video, squashed)
        except (UserError, OSError):  # it cannot be loaded either, and is then skipped with the reason
            continue
        if reason:
            return f"the item {item.id} is read otherwise: {reason}"
    return None


def check_each_task(skipped: dict[str, str], items: Sequence[Item], max_skipped: float) -> None:
    """The limit holds for each task too, or one could vanish from the average unseen."""
    check_skipped(skipped, len(items), "questions", max_skipped)
    for task, count in Counter(item.task for item in items).items():
        of_task = {item.id: skipped[item.id] for item in items if item.task == task and item.id in skipped}
        check_skipped(of_task, count, f"questions of the task {task}", max_skipped, is_part=True)


def check_held_out(args: argparse.Namespace, spec: ModelSpec, everything: Sequence[Item]) -> set[str]:
    """The ids of the items about a place that the model trained on. They are refused unless they were asked for."""
    if not spec.trained_on:
        return set()
    known = seen.Seen(spec.trained_on)
    checking = tqdm(everything, "looking for trained places", delay=5, leave=False)
    places = {item.location for item in checking if any(map(known.shows, item.media.files))}
    chosen = everything[: args.limit]
    ids = [item.id for item in chosen if item.location in places]

    allowed = args.allow_seen or args.split == "train"
    if ids and not allowed and args.benchmark == "synspat" and args.split == "all":
        allowed = seen.record_of(by_clip(read_questions(args.data, "train"))).keys() <= spec.trained_on.keys()
    if ids and not allowed:
        problem = (
            f"{len(ids)} of {len(chosen)} questions, such as {ids[0]}, are about places that {args.model} trained on"
        )
        raise UserError(f"{problem}, so its score would not be held out; --allow-seen scores them all the same")
    return set(ids)


def run(args: argparse.Namespace, device: torch.device) -> None:
    # Read the questions, and look for their media before any weights load.
    benchmark, everything, revision = read_benchmark(args)
    chosen = everything[: args.limit]
    absent = {}
    if not args.blind:
        absent = {media: media.missing() for media in dict.fromkeys(item.media for item in everything)}
    skipped = {item.id: f"{absent[item.media][0]} is missing" for item in chosen if absent.get(item.media)}
    if not args.blind and args.benchmark == "custom":
        skipped |= {item.id: NO_MEDIA for item in chosen if not item.media.files}
    check_each_task(skipped, chosen, args.max_skipped)
    spec = apply_protocol(args, benchmark, everything)
    args.dtype = pick_dtype(args.dtype, device)
    seen_ids = check_held_out(args, spec, everything)
    others = None
    if spec.geometry_control == "other" and not args.blind:
        others = other_scenes([item for item in everything if item.media.files and not absent[item.media]])
    inputs = {"model": spec.digest(), "data": fingerprint(chosen)}
    manifest = outputs.claim_together(
        args.out, "eval.json", cli.record(args, free=["allow_seen"], unrecorded=["batch_size"]), inputs
    )

    # Answer what has no prediction yet.
    ledger = Ledger(args.out / "predictions.jsonl", [item.id for item in chosen])
    present = [item for item in chosen if item.id not in skipped]
    is_half_done = ledger.done and any(item.id not in ledger.done for item in present)
    if is_half_done and migrations.began_before("0.5", manifest):
        reason = now_read_otherwise(spec, present, args)
        if reason:
            raise migrations.read_otherwise(args.out, manifest, reason)
    units = ranks.my_share(plan(present, args))
    my_media = {item.media for unit in units for item in unit}
    checking = tqdm(my_media, "checking media", delay=5, leave=False)
    digests = {media: None if args.blind else digest_of(media, spec.backbone.needs_depth) for media in checking}
    todo = [unit for unit in units if not all(is_answered(item, digests[item.media], ledger) for item in unit)]
    unreadable = {}
    if todo:
        cache = TensorCache(memory_bytes=0) if args.no_prefix_reuse else TensorCache(args.cache_dir, args.cache_size)
        model = checkpoint.load(spec, device, args.dtype, cache)
        unreadable = answer(model, todo, others, digests, ledger, args)
    unreadable = ranks.merged(unreadable)
    rows = ledger.collect()
    if unreadable:
        skipped |= unreadable
        check_each_task(skipped, chosen, args.max_skipped)
    if ranks.RANK > 0:
        return

    # Score them all anew, since the scorer may have been corrected while the run lay unfinished.
    for item in chosen:
        if item.id in rows:
            rows[item.id] |= scored_row(benchmark, item, rows[item.id]["prediction"], spec.writes_map)
    files.write_rows(ledger.path, rows.values())
    protocol = describe_protocol(args, benchmark, spec.backbone)
    record = manifest | {"protocol": protocol, "revision": revision, "skipped": skipped}
    scored = [item for item in chosen if item.id not in skipped]
    record["model"] = spec.name if spec.name == spec.weights.hub_id else f"{spec.name} ({inputs['model'][:8]})"
    record["seen"] = sum(item.id in seen_ids for item in scored) if spec.trained_on else None
    report(args, record, everything, {item.id: rows[item.id] for item in scored})


def report(args: argparse.Namespace, record: Json, everything: list[Item], rows: dict[str, Json]) -> None:
    """Write results.json and the page of items, and print the table."""
    benchmark = BENCHMARKS[args.benchmark]
    predictions = {name: row["prediction"] for name, row in rows.items()}
    answered = [item for item in everything if item.id in rows]
    shown = [scores.prediction_row(benchmark, item, predictions[item.id]) | rows[item.id] for item in answered]
    if not any(item.answer for item in answered):
        title = f"{len(shown)} replies, which are not scored, since no question has an 'answer'"
        print(f"{title}: {item_pages.items_page(args.out, title, shown)}")
        return

    results = record | {"benchmark": args.benchmark, "split": args.split}
    results |= scores.results(args.benchmark, benchmark, everything, predictions)
    tokens = [row["visual_tokens"] for row in rows.values()]
    results["visual_tokens"] = None if None in tokens else float(np.mean(tokens))
    files.write_json(args.out / "results.json", results)
    if unfinished := sum(prediction == answers.STILL_REASONING for prediction in predictions.values()):
        warn(f"{unfinished} replies ended before their reasoning did, and score nothing; raise --max-new-tokens")
    print(scores.as_text(results))

    title = f"{args.benchmark}: {results['overall']:.1f} on {results['count']} items"
    print(f"Every item: {item_pages.items_page(args.out, title, shown, scores.remarks(results))}")


# --- score ---


def read_predictions(args: argparse.Namespace, everything: list[Item]) -> dict[str, str]:
    known = {item.id: item for item in everything}
    predictions = {}
    for row in read_rows([args.predictions]):
        is_logged = lmms_logs.is_sample(row)
        name = lmms_logs.item_id(row, known, everything) if is_logged else row.id()
        if name in predictions:
            raise UserError(f"{row.where}: the id {name!r} is used twice")
        if name not in known and args.split != "debiased":  # the full set's predictions serve for that subset
            raise UserError(f"{row.where}: {args.benchmark} ({args.split}) has no id {name!r}")
        if is_logged:
            predictions[name] = lmms_logs.reply(row)
        elif "prediction" in row.values and row.values["prediction"] is None:  # a reply that scores nothing
            predictions[name] = answers.NO_REPLY
        elif row.values.get("prediction") == "":
            predictions[name] = ""
        else:  # no such key at all is a mistake
            predictions[name] = row.text("prediction")
        if "think>" in predictions[name]:
            predictions[name] = answers.final_reply(predictions[name], writes_map=False)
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

    rows = {item.id: scores.prediction_row(benchmark, item, predictions[item.id]) | UNSEEN for item in chosen}
    files.write_rows(args.out / "predictions.jsonl", rows.values())
    protocol = dict.fromkeys(("prompt", "frames", "resize"), "unknown")
    report(
        args,
        manifest | {"protocol": protocol, "revision": revision, "skipped": {}, "model": None, "seen": None},
        everything,
        rows,
    )


# --- compare ---


def compare(args: argparse.Namespace) -> None:
    from topofuse.reports import comparison  # only this command waits for Matplotlib

    arms = cli.arms(args.arms)
    results = comparison.read_results(arms)
    first_folder, first = next(iter(results.items()))
    if first["benchmark"] not in BENCHMARKS:
        raise UserError(
            f"{first_folder} is a run of the benchmark {first['benchmark']}, which this program lacks; give --code"
        )

    # The table shows each arm's first model, its seeds, and the parts of its protocol that not all arms share.
    protocols = {folder: result["protocol"] for folder, result in results.items()}
    settings: dict[str, Json] = {}
    for arm, differing in comparison.differing_settings(arms, protocols).items():
        settings[arm] = {"model": results[arms[arm][0]]["model"] or "unknown", "seeds": len(arms[arm])} | {
            key: value or "none" for key, value in differing.items()
        }

    # Each run's figures, on the same resamples of the places.
    rows = comparison.read_answers(results)
    different_views = comparison.different_views(arms, results, rows)
    place_of = comparison.places_of(results, rows)
    by_task = defaultdict(set)
    for name, row in rows[first_folder].items():
        by_task[row["task"]].add(place_of[name])
    places = len(set().union(*by_task.values()))
    resampled = {}
    for folder, by_id in rows.items():
        listed = [row | {"place": place_of[name]} for name, row in by_id.items()]
        values = [row["score"] for row in by_id.values()]
        resampled[folder] = scores.figures(BENCHMARKS[first["benchmark"]], listed, values, stats.resamples(places))

    # Each arm's mean over its seeds, and its paired difference from the first arm.
    first_seeds = next(iter(arms.values()))
    summary: dict[str, Json] = {}
    for arm, seeds in arms.items():
        summary[arm] = {}
        for name in resampled[first_folder]:
            counted = len(by_task.get(name, ())) or places  # a task may be asked in only a few
            ours = np.stack([resampled[folder][name] for folder in seeds])  # (seeds, draws)
            theirs = np.stack([resampled[folder][name] for folder in first_seeds])
            mean, difference = stats.compare(ours, theirs, counted, bounds=(0, 100))
            summary[arm][name] = scores.credible(mean) | {"difference": scores.credible(difference)}

    content = files.digest(list(arms), *(folder / "predictions.jsonl" for folder in results))
    args.out = args.out or first_folder.resolve().parent / f"compare-{content[:8]}"
    manifest = outputs.claim(args.out, "compare.json", cli.record(args), {"arms": content})
    compared = {
        "benchmark": first["benchmark"],
        "scenes": len({row["scene"] for row in rows[first_folder].values()}),
        "places": places,
    }
    lines = {"overall": first, **first["averages"], **first["tasks"]}
    floors = {
        floor: {name: line[floor] for name, line in lines.items() if line.get(floor) is not None}
        for floor in scores.FLOORS
    }
    compared |= {"arms": summary, **floors, "different_views": different_views}
    files.write_json(args.out / "comparison.json", manifest | compared)
    name = f"{first['benchmark']} (partial)" if first["partial"] else first["benchmark"]
    title = f"{name}: {first['count']} items in {places} places"
    comparison.comparison(args.out, title, summary, settings, different_views, floors)
    item_pages.changes_page(args.out, title, comparison.changed_pairs(arms, rows), different_views)


# --- ask ---


def ask(args: argparse.Namespace, device: torch.device) -> None:
    for path in args.media:
        if not local_path(Path(), path).exists():  # found out ahead of the weights
            raise UserError(f"{path} does not exist")
    if not user_media(args.media).clip:
        cli.no_effect(args, "--frames --clips-as", "on images, which are all shown")
    cli.warn_of_idle_flags(args)
    options = {name: getattr(args, name) for name in ("clips_as", "cache_size", "geometry_control", "code")}
    model = topofuse.load(args.model, device, args.dtype, args.resize, args.cache_dir, **options)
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
            if args.command == "run":
                run(args, device)
            else:
                ask(args, device)


if __name__ == "__main__":
    cli.run(main)
