"""Import real scans as a folder of scenes with questions about them, which every other script takes as --data.

Frames are turned upright, the world gets z up, masks are derived where there are none, and long scans are cut into
clips. Writes DATA/scenes/<id>/ (scene.json, and frames, masks and depth per clip), the questions in DATA/train.jsonl
and DATA/val.jsonl, which share no place, import.json with what was skipped or looks wrong, and contact_sheet.png.
Look at that sheet before you train. Given again, the command takes in scans that were mended or added; every place
keeps its split, and rows that you added stay. docs/scans.md describes the layouts.

    python import_scans.py --layout scannet --scans scannet/scans --out data/scannet
    python import_scans.py --layout plain --scans captures/scans.jsonl --out data/mine --frames 4
"""

import argparse
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm import tqdm

from topofuse import cli
from topofuse.common import files, json_files, outputs
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.outputs import check_skipped
from topofuse.common.ranks import end_with_parent
from topofuse.data import marks
from topofuse.data.scenes import SPLITS
from topofuse.data.vsibench_rooms import room_in
from topofuse.media.images import spaced
from topofuse.scans import checks, layouts, masks, questions, selection, shots, splits
from topofuse.scans.questions import Balance
from topofuse.scans.rooms import Room
from topofuse.scans.scan import BadScan, Frame, Scan, Source, fingerprint, hashable, reading, tracked
from topofuse.scans.splits import Division, Entry

# --- Settings ---

SAFE_NAME = re.compile(r"[\w-]([\w. -]*[\w-])?")  # of a folder, on any system
CLIP_KEYS = ("scene_id", "group", "trajectory", "image_path", "object_names", "object_coords")
WARNINGS_SHOWN = 5


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__, manifest="dataset.json")
    add = parser.add_argument
    add("--layout", choices=list(layouts.LAYOUTS), required=True, help="how the scans lie on disk")
    add(
        "--scans",
        type=Path,
        required=True,
        help="for plain, a JSON Lines file or another table; for the others, a folder",
    )
    add("--out", type=Path, required=True, help="folder to write")
    add("--frames", type=cli.number(int, 1, 1000), default=16, help="most frames per clip")
    add("--clips", type=cli.number(int, 1, 1000), default=4, help="most clips per scan")
    add("--questions", type=cli.number(int, 0, 1000), default=5, help="most per clip")
    add(
        "--kinds",
        nargs="+",
        choices=list(questions.KINDS),
        metavar="KIND",
        help=f"of question, from {', '.join(questions.KINDS)} (default: all that leave the frames as they are)",
    )
    add("--val-share", type=cli.FRACTION, default=0.1, help="fraction of the places that is validation")
    add("--keep-suspect", action="store_true", help="import the scans that the checks find wrong, too")
    add("--allow-vsibench", action="store_true", help="let the rooms that VSI-Bench asks about into train.jsonl")
    add("--seed", type=cli.COUNT, default=0, help="sets the split and the questions")
    add("--workers", type=cli.COUNT, default=os.cpu_count(), help="processes; the output does not depend on it")
    cli.add_max_skipped(add)
    parser.no_effect("--kinds", "with --questions 0", lambda args: not args.questions)
    return parser.parse_args(argv)


# --- One scan ---


@dataclass(frozen=True)
class Outcome:
    """What is kept in memory about each scan. The rest is in its folder."""

    id: str
    problem: str | None = None  # why it was skipped
    entry: Entry = field(default_factory=lambda: Entry(group=""))
    in_vsibench: bool = False
    warnings: tuple[str, ...] = ()
    untracked: int = 0  # frames


def folder_of(out: Path, scan_id: str) -> Path:
    """An id that cannot be a folder's name is cleaned, and gets a digest that keeps it apart from others."""
    if SAFE_NAME.fullmatch(scan_id) and len(scan_id.encode()) <= 200:
        return out / "scenes" / scan_id
    cleaned = re.sub(r"[^A-Za-z0-9-]+", "_", scan_id)[:40]
    return out / "scenes" / f"{cleaned}+{files.digest(scan_id)[:12]}"


def write_clip(
    scan: Scan, frames: list[Frame], turns: int, folder: Path, marking: np.random.Generator | None
) -> tuple[Json, questions.Seen, list[checks.Preview]]:
    """Write frames, masks and depth. Returns the clip's cameras, what it shows, and its frames for the checks."""
    has_depth = any(frame.depth is not None for frame in scan.frames)
    seen = questions.Seen()
    previews = []
    intrinsics = []
    for number, frame in enumerate(frames):
        with reading():
            shot = shots.load(scan, frame)
        previews.append(checks.preview_of(shot))
        if shot.size != previews[0].image_size:
            raise BadScan(f"{frame.image} and {frames[0].image} differ in size, and a clip's frames must not")

        shot = shots.turned(shot, turns)
        mask = masks.mask_of(shot, scan.objects)
        seen.add(mask, shot.world_to_camera, shot.depth)
        intrinsics.append(shot.intrinsics.tolist())

        if marking and len(frames) == 1 and shot.depth is not None:
            seen.marks = marks.scatter(shot.depth, marking)

        stem = f"{number:03}"
        if marking and seen.marks is not None:
            shots.save_marked(shot, seen.marks, marking, folder / "frames" / stem)
            shots.save_image(shot, folder / "unmarked" / stem)
        else:
            shots.save_image(shot, folder / "frames" / stem)
        shots.save_mask(mask, len(scan.objects), folder / "masks" / stem)
        if has_depth:
            shots.save_depth(shot, folder / "depth" / stem)

    cameras = {"intrinsics": intrinsics[0], "world_to_camera": np.stack(seen.cameras).tolist()}
    if any(matrix != intrinsics[0] for matrix in intrinsics):
        cameras["frame_intrinsics"] = intrinsics
    if seen.marks is not None:
        cameras["marks"] = seen.marks.tolist()
    return cameras, seen, previews


def write_scene(args: argparse.Namespace, scan: Scan, cut: list[list[Frame]], folder: Path) -> Json:
    """Write a scan's clips and its scene.json. Returns its warnings, and the fair questions about each clip."""
    turns = shots.turns_to_upright(scan.frames)
    room = Room(scan.objects, scan.complete)
    kinds = args.kinds or questions.UNMARKED_KINDS
    trajectories: list[Json] = []
    candidates = []
    previews: list[checks.Preview] = []
    for number, frames in enumerate(cut):
        clip_folder = folder / f"t{len(trajectories)}"
        seed = [args.seed, int(files.digest(scan.id), 16), number]
        marking = np.random.default_rng(seed) if marks.KIND in kinds else None
        cameras, seen, clip_previews = write_clip(scan, frames, turns, clip_folder, marking)
        previews = (previews + clip_previews)[: checks.PREVIEWS]

        # Walls can hide all that a clip faces. Such a clip goes, unless the scan would be left with none.
        is_last_chance = not trajectories and number == len(cut) - 1
        if scan.objects and not seen.first_shown and not is_last_chance:
            files.remove(clip_folder)
            continue
        trajectories.append(cameras)
        candidates.append(questions.candidates(room, seen, kinds, args.questions, seed))

    fault = checks.diagnose(scan, previews)
    if fault and not args.keep_suspect:
        raise BadScan(f"{fault} (--keep-suspect imports it all the same)")
    warnings = [fault] if fault else []
    if checks.has_empty_depth(previews) and fault != checks.EMPTY_DEPTH:
        warnings.append(checks.EMPTY_DEPTH)
    if marks.KIND in kinds and not any("marks" in cameras for cameras in trajectories):
        warnings.append("no marks were drawn: they need --frames 1, and depth without holes under each")
    warnings += scan.warnings

    objects = [thing.as_json() for thing in scan.objects]
    scene = {"imported": args.layout, "group": scan.group, "objects": objects, "trajectories": trajectories}
    files.write_json(folder / "scene.json", scene)
    return {"warnings": warnings, "turned_clockwise": 90 * turns, "candidates": candidates}


def remove_rows(out: Path) -> None:
    """Nothing is lost: splits.json has a user's rows until they are written again."""
    for split in SPLITS:
        files.remove(out / f"{split}.jsonl")


def import_scan(args: argparse.Namespace, source: Source) -> Outcome:
    """A scan's folder depends on the flags and its own files alone, so any worker may write it, in any order."""
    folder = folder_of(args.out, source.id)
    record_path = folder / "record.json"
    try:
        with reading():
            whole = layouts.read_scan(args.layout, source)
            scan = masks.with_centres(tracked(whole))
            cut = selection.cut(scan, args.frames, args.clips)
            digest = fingerprint(scan, cut)
            pictures = [files.digest(hashable(frame.image))[:16] for frames in cut for frame in frames]

        # A folder from an earlier run is kept only if it was made from the same content.
        if not record_path.exists() or json_files.read_json(record_path).get("digest") != digest:
            with files.atomic(folder) as scratch:
                record = write_scene(args, scan, cut, scratch)
                files.write_json(scratch / record_path.name, {"digest": digest} | record)
                if folder.exists():
                    remove_rows(args.out)  # They describe the folder that is being replaced.
                    files.remove(folder)
    except BadScan as error:
        return Outcome(source.id, problem=str(error))

    record = json_files.read_json(record_path)
    image = os.path.relpath(str(scan.frames[0].image), args.scans)
    in_vsibench = room_in(f"{scan.id} {scan.group} {image}") is not None
    asked = "val" if in_vsibench and not args.allow_vsibench else scan.split
    return Outcome(
        id=scan.id,
        entry=Entry(scan.group, pictures, asked),
        in_vsibench=in_vsibench,
        warnings=(*record["warnings"], *scan.notes),
        untracked=len(whole.frames) - len(scan.frames),
    )


# --- All scans ---


def import_all(args: argparse.Namespace, sources: list[Source]) -> list[Outcome]:
    """Stops early once more scans have been skipped than --max-skipped allows."""
    outcomes = []
    skipped = 0
    with ExitStack() as stack:
        work = partial(import_scan, args)
        results: Iterator[Outcome] = map(work, sources)
        if min(args.workers, len(sources)) > 1:
            pool = ProcessPoolExecutor(min(args.workers, len(sources)), initializer=end_with_parent)
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(work, sources)
        for outcome in stack.enter_context(tqdm(results, "importing", len(sources), unit="scan")):
            outcomes.append(outcome)
            if outcome.problem:
                skipped += 1
            if skipped > args.max_skipped * len(sources):
                break
    return outcomes


# --- The rows, and what is kept of earlier ones ---


@dataclass
class Kept:
    """What splits.json holds."""

    scans: dict[str, Entry]
    added: dict[str, list[tuple[int, Json]]]  # a user's rows in each split, with their indices

    def save(self, out: Path) -> None:
        scans = {scan_id: asdict(entry) for scan_id, entry in self.scans.items()}
        files.write_json(out / "splits.json", {"format": files.FORMAT, "scans": scans, "added": self.added})


def clip_fields(out: Path, scan_id: str, place: str) -> list[Json]:
    """For each clip of a scan, what every row about it holds."""
    folder = folder_of(out, scan_id)
    scene = json_files.read_json(folder / "scene.json")
    return [
        {
            "scene_id": scan_id,
            "group": place,
            "trajectory": trajectory,
            "image_path": f"scenes/{folder.name}/t{trajectory}/frames",
            "object_names": [thing["name"] for thing in scene["objects"]],
            "object_coords": [thing["world_position"] for thing in scene["objects"]],
        }
        for trajectory in range(len(scene["trajectories"]))
    ]


def read_kept(out: Path, listed: set[str]) -> Kept:
    """Each scan's split so far, and the rows that no import wrote. `listed` has the ids of --scans."""
    is_remembered = (out / "splits.json").exists()
    stored = files.read_stored(out / "splits.json") if is_remembered else {"scans": {}, "added": {}}
    kept = Kept({scan_id: Entry(**entry) for scan_id, entry in stored["scans"].items()}, stored["added"])

    @lru_cache(maxsize=1)  # the rows about one scan come one after another
    def questions_of(scan_id: str) -> list[Json] | None:
        path = folder_of(out, scan_id) / "record.json"
        if not path.exists():
            return None
        fair = [question for clip in json_files.read_json(path)["candidates"] for question in clip]
        return [questions.NO_QUESTION, *chain.from_iterable(map(questions.every_question, fair))]

    def is_own(row: Json) -> bool:
        scan_id = str(row.get("scene_id"))
        if not re.fullmatch(rf"{re.escape(scan_id)}_t\d+_q\d+", str(row.get("id"))):
            return False
        fair = questions_of(scan_id)
        if fair is None:  # The scan's folder has been deleted, or was never ours.
            return scan_id in listed
        return {key: value for key, value in row.items() if key not in ("id", *CLIP_KEYS)} in fair

    # Where a file is there it has the last word, since a user may have moved a scan's rows.
    for split in SPLITS:
        path = out / f"{split}.jsonl"
        if not path.exists():
            continue
        kept.added[split] = []
        for index, line in enumerate(json_files.lines(path)):
            row = json_files.parse(line.text, f"{path}:{line.number}", dict)
            if not is_own(row):
                kept.added[split].append((index, row))
                continue
            scan_id = str(row["scene_id"])
            if scan_id not in listed:
                problem = f"--scans holds other content: it lacks the scan {scan_id}, which {path} has rows about"
                raise UserError(f"{problem}. List it again, delete those rows, or choose another --out")
            found = Entry(row.get("group", scan_id), as_found=not is_remembered)
            kept.scans[scan_id] = replace(kept.scans.get(scan_id, found), split=split)
    return kept


def follow_scans(out: Path, kept: Kept, division: Division) -> Kept:
    """A user's row about a scan takes on that scan's objects and place, and moves with it."""
    added: dict[str, list[tuple[int, Json]]] = {split: [] for split in SPLITS}
    for split, rows in kept.added.items():
        for index, row in rows:
            scan_id = json_files.as_id(row.get("scene_id"))
            new_split = split
            if scan_id in division.places:
                for clip in clip_fields(out, scan_id, division.places[scan_id]):
                    if clip["image_path"] == row.get("image_path"):
                        row = row | clip
                if scan_id in kept.scans and kept.scans[scan_id].split == split:
                    new_split = division.entries[scan_id].split or split
            added[new_split].append((index, row))
    return Kept(division.entries, added)


def write_split(
    args: argparse.Namespace, split: str, places: dict[str, str], kept: Kept, captions: dict[str, list[str]]
) -> None:
    """Rows are written as they come, so that memory does not grow. The scans in `captions` get theirs added."""
    path = args.out / f"{split}.jsonl"
    members = [scan_id for scan_id in places if kept.scans[scan_id].split == split]

    def candidates_of(scan_id: str) -> list[list[Json]]:
        return json_files.read_json(folder_of(args.out, scan_id) / "record.json")["candidates"]

    balance = Balance(chain.from_iterable(map(candidates_of, members)), args.seed)

    def own_rows() -> Iterator[Json]:
        for scan_id in tqdm(members, f"writing {path.name}", unit="scan", leave=False, delay=2):
            for clip, fair in zip(clip_fields(args.out, scan_id, places[scan_id]), candidates_of(scan_id), strict=True):
                for row in balance.rows(clip, fair, args.questions):
                    if scan_id in captions and row["trajectory"] == 0 and row["question"]:
                        captions[scan_id].append(f"{row['question']}  -> {row['answer']}")
                    yield row

    taken = {str(row.get("id")) for rows in kept.added.values() for _, row in rows}
    with files.atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        for row in splits.with_added(own_rows(), kept.added[split], taken):
            file.write(json.dumps(row) + "\n")

    count = len({places[scan_id] for scan_id in members})
    print(f"{path}: {balance.kinds.total()} questions about {len(members)} scans of {count} places")
    if kept.added[split]:
        print(f"  and {len(kept.added[split])} rows of your own")
    if balance.kinds:
        print("  " + ", ".join(f"{count} {kind}" for kind, count in balance.kinds.most_common()))
    elif split == "val" and members:
        warn(f"{path} has no question to evaluate on; if the scans have objects, raise --val-share or change --seed")


def show_warnings(imported: list[Outcome], report_path: Path) -> None:
    """Scans whose warnings differ only in their figures are shown once, the commonest first."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for outcome in imported:
        for warning in outcome.warnings:
            gist = re.sub(r"[-+.\de]*\d", "", warning)
            counts[gist] += 1
            examples.setdefault(gist, f"{outcome.id}: {warning}")
    for gist, count in counts.most_common(WARNINGS_SHOWN):
        warn(f"{examples[gist]} ({count} of {len(imported)} scans)")
    if counts:
        print(f"Every warning, by scan: {report_path}")


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    sources = layouts.find_scans(args.layout, args.scans)
    outputs.claim(args.out, "dataset.json", cli.record(args, ["scans", "keep_suspect"], unrecorded=["workers"]), {})
    kept = read_kept(args.out, {source.id for source in sources})
    kept.save(args.out)

    # Write each scan's folder, and split by place.
    outcomes = import_all(args, sources)
    entries = {outcome.id: outcome.entry for outcome in outcomes if not outcome.problem}
    division = splits.divide(entries, kept.scans, args.val_share, args.seed)
    imported = [outcome for outcome in outcomes if outcome.id in division.places]
    places = {outcome.id: division.places[outcome.id] for outcome in imported}

    # Note what went wrong before anything can stop the run.
    skipped = {outcome.id: outcome.problem for outcome in outcomes if outcome.problem} | division.refused
    report = {
        "scans": len(sources),
        "imported": len(imported),
        "skipped": skipped,
        "warnings": {outcome.id: outcome.warnings for outcome in imported if outcome.warnings},
        "untracked_frames": {outcome.id: outcome.untracked for outcome in imported if outcome.untracked},
        "vsibench": [outcome.id for outcome in imported if outcome.in_vsibench],
    }
    files.write_json(args.out / "import.json", report)
    check_skipped(skipped, len(sources), "scans", args.max_skipped)
    show_warnings(imported, args.out / "import.json")
    untracked = sum(outcome.untracked for outcome in imported)
    if untracked:
        print(f"Dropped {untracked} frames that have no pose")

    held_out = {places[outcome.id] for outcome in imported if outcome.in_vsibench}
    if held_out and args.allow_vsibench:
        warn(f"{len(held_out)} places are in VSI-Bench, so its score is no fair test of a model that trains on them")
    elif held_out:
        print(f"{len(held_out)} places are in VSI-Bench and go to val.jsonl; --allow-vsibench lets them be trained on")
    else:
        cli.no_effect(args, "--allow-vsibench", "here, since no scan is of one of its rooms")
    if division.outdated:
        warn(
            f"{len(division.outdated)} scans, such as {division.outdated[0]}, stay where an earlier release put them, "
            "though they ask for the other split or share a place with it; import into a new --out to mend that"
        )

    # The sheet shows scans with warnings first, then others from all over the input.
    from topofuse.scans import sheets  # Matplotlib is too slow to import for --help.

    suspects = [outcome for outcome in imported if outcome.warnings]
    spread = [imported[index] for index in spaced(len(imported), sheets.SCANS)]
    captions: dict[str, list[str]] = {}
    for outcome in suspects[: sheets.SCANS // 2] + spread:
        if len(captions) < sheets.SCANS:
            captions[outcome.id] = [outcome.id, *(f"WARNING: {warning}" for warning in outcome.warnings)]

    # If a scan changes its split, a kill between the two files must not leave it in both.
    if any(entry.split != division.entries[scan_id].split for scan_id, entry in kept.scans.items()):
        remove_rows(args.out)
    kept = follow_scans(args.out, kept, division)
    kept.save(args.out)
    for split in SPLITS:
        write_split(args, split, places, kept, captions)
    Kept(kept.scans, added={}).save(args.out)

    shown = [(folder_of(args.out, scan_id), caption) for scan_id, caption in captions.items()]
    sheets.draw(shown, args.out / "contact_sheet.png")
    print(f"Contact sheet: {args.out / 'contact_sheet.png'}")


if __name__ == "__main__":
    cli.run(main)
