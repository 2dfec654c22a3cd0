"""What a trainer reads: its rows, the way from a row to a sample, and what it is measured on meanwhile."""

import argparse
from collections import Counter
from collections.abc import Hashable
from functools import cached_property, lru_cache, partial

import numpy as np
from PIL.Image import Image

from topofuse import cli
from topofuse.backbones.base import Backbone
from topofuse.common import fields, ranks
from topofuse.common.errors import LeftOut, UserError, warn
from topofuse.data import cells, conversations, marks, points, seen
from topofuse.data.cameras import floor_axes
from topofuse.data.conversations import Example, FrameSampling, TrainingRow, names_in
from topofuse.data.dialogues import PLACEHOLDER
from topofuse.data.other_scenes import OtherScenes, clip_names
from topofuse.data.own_rows import Misleading
from topofuse.data.scenes import Clip, Question, by_clip, data_digests, read_questions
from topofuse.geometry import Encoder
from topofuse.media import open_frames
from topofuse.media.images import frame_files
from topofuse.media.references import File
from topofuse.model.inputs import (
    THINK_TAGS,
    Sample,
    about_views,
    changed_since_format_1,
    other_views,
    text_tokens,
    views_of,
)
from topofuse.model.spec import ModelSpec
from topofuse.topology.pooling import Pooling, check_depth, scene_sample


def cognitive_map(clip: Clip, frames: int | None) -> str:
    """What a `cogmap` model writes ahead of an answer: each shown object, right of the first camera, ahead, and up."""
    _, pose = clip.first_camera()
    coords = np.array(clip.coords).reshape(-1, 3)
    floor = floor_axes(coords, pose)
    lines = ""
    for index in sorted(
        set(clip.shown(clip.masks(frames))).intersection(clip.objects), key=lambda index: (clip.names[index], index)
    ):
        right, ahead = floor[index]
        lines += f"{clip.names[index]}: ({right:z.1f}, {ahead:z.1f}, {coords[index, 2]:.1f})\n"
    return lines


# --- Questions about what the model is not shown ---


@lru_cache(maxsize=4)  # the questions of a pack come one after another
def shown_objects(backbone: Backbone, clip: Clip, frames: int | None) -> frozenset[int]:
    """The objects that the model's view of the chosen frames shows. Without masks, all are taken to be shown."""
    if not (clip.names and (clip.folder.parent / "masks").is_dir()):
        return frozenset(range(len(clip.names)))
    return frozenset(clip.shown(backbone.view(clip.masks(frames), backbone.clips_as == "video", masks=True)))


def _cropped_away(backbone: Backbone, question: Question) -> str | None:
    """A cell, or a mark's circle or letter, that the question points at and of which a crop leaves less than half."""
    if not backbone.resize.rule.startswith("crop"):
        return None
    size = open_frames(question.clip.folder).size(0)
    if question.kind == cells.KIND:
        masks = [cells.as_mask(size)]
    else:
        circles = question.clip.marks()
        masks = [marks.as_mask(size, circles), marks.as_mask(size, marks.labels(size, circles))]

    for view in backbone.view(masks, video=False, masks=True):
        pixels = np.bincount(np.asarray(view).ravel(), minlength=cells.SIDE**2 + 1)[1:]
        for _, index in question.pointers:
            if pixels[index] < max(pixels.max() / 2, 1):
                return f"cell {cells.name(index)}" if question.kind == cells.KIND else f"mark {marks.LETTERS[index]}"
    return None


def lost_object(backbone: Backbone, question: Question, frames: int | None) -> str | None:
    """The name of an object that the question is about, and that --frames or a crop has taken out of its clip."""
    clip = question.clip
    if question.pointers:
        return _cropped_away(backbone, question)
    sees_all = not backbone.resize.rule.startswith("crop") and (not frames or frames >= len(frame_files(clip.folder)))
    if sees_all:
        return None
    named = {index for _, objects in names_in(question.text, clip.names) for index in objects}
    unseen = named and named - shown_objects(backbone, clip, frames)
    lost = unseen and unseen.intersection(clip.shown(clip.masks(None)))  # one may ask after what no frame shows
    return clip.names[min(lost)] if lost else None


def check_answerable(backbone: Backbone, row: TrainingRow, frames: int | None) -> None:
    """Training on such a question would teach the model to guess."""
    if isinstance(row.content, Question) and (name := lost_object(backbone, row.content, frames)):
        raise LeftOut(f"it asks about the {name}, which --frames or --resize keeps from the model")


# --- Conversations ---


def _text_read_otherwise(backbone: Backbone, row: TrainingRow) -> str | None:
    if isinstance(row.content, Question):
        return None
    dialogue = row.dialogue()
    if dialogue.beyond_format_1:
        return "keys or turns of it that were not read now are"
    text = PLACEHOLDER.sub("", str(dialogue.turns))
    if "<" in text and any(token in text for token in text_tokens(backbone) - set(THINK_TAGS)):
        return "its special tokens are no longer refused"
    return None


def row_read_otherwise(backbone: Backbone, row: TrainingRow, sampling: FrameSampling) -> str | None:
    """Why a row now trains otherwise than in a run of format 1, if it does. No frame is decoded."""
    try:
        check_answerable(backbone, row, sampling.frames)
        reason = _text_read_otherwise(backbone, row)
        for frames, indices in [] if reason else Example(row, sampling).shots:
            reason = reason or changed_since_format_1(backbone, frames, len(indices), backbone.clips_as == "video")
    except (LeftOut, Misleading) as why:
        return f"the row {row.id} is now left out: {why}"
    except (UserError, OSError):  # the loop skips the row, and says why
        return None
    return reason and f"the row {row.id} is read otherwise: {reason}"


class ConversationLoader:
    """A row of a training mix as a sample. A pack's rows come one after another, so the last frames are kept.

    Under a control, the other scenes are drawn from `rows`. `with_depth` is for an encoder that needs it.
    """

    def __init__(
        self, spec: ModelSpec, sampling: FrameSampling, rows: list[TrainingRow], seed: int, with_depth: bool = False
    ) -> None:
        self.backbone = spec.backbone
        self.writes_map = spec.writes_map
        self.sampling = sampling
        self.view = partial(views_of, spec.backbone, with_depth=with_depth)
        self.others = None
        if spec.geometry_control == "other":
            clips = {row.clip: row for row in rows if row.has_media}
            self.others = OtherScenes(list(clips.values()), conversations.scene_names, seed).checked()

        self.clip: Hashable = None
        self.views: list[Image] = []
        self.other_views: list[Image] | None = None

    def _views(self, row: TrainingRow) -> list[Image]:
        return self.view(Example(row, self.sampling).images())

    def __call__(self, row: TrainingRow) -> Sample:
        example = Example(row, self.sampling)
        if row.clip != self.clip:
            self.clip = None  # until all its frames are here
            self.views = self.view(example.images())
            self.other_views = self.others.load(row, self._views) if self.others and self.views else None
            self.clip = row.clip

        turns = example.turns
        if self.writes_map and isinstance(row.content, Question):
            turns = [
                (question, cognitive_map(row.content.clip, self.sampling.frames) + row.content.answer)
                for question, _ in turns
            ]
        sample = about_views(self.backbone, turns, self.views, system=example.system)
        sample.geometry_frames = self.other_views
        return sample


class Conversations:
    """The sources of --data and --eval-data. No pixels are read until `load` is given a row."""

    def __init__(self, args: argparse.Namespace, spec: ModelSpec, encoder: Encoder | None) -> None:
        self.backbone = spec.backbone
        self.sampling = cli.fill(FrameSampling, args)
        self.needs_depth = bool(encoder and encoder.needs_depth)
        columns = fields.parse_columns(args.columns)
        self.rows = conversations.read(args.data, args.seed, columns=columns)
        self.folders = [part.path for part in args.data if part.path.is_dir()]
        self.left_out: Counter[str] = Counter()  # by source, the rows that the run never draws
        self.in_vsibench = {row.id: row.vsibench_room for row in self.rows if row.vsibench_room}
        if self.in_vsibench and not args.allow_vsibench:
            self._leave_out_vsibench()
        if not args.dry_run:  # which lists every row's faults
            conversations.check_sources(self.rows, self.sampling)
        if self.needs_depth:
            points.check_any(conversations.media_paths(self.rows), "the start of --data")
        self.loader = ConversationLoader(spec, self.sampling, self.rows, args.seed, self.needs_depth)

        self.held_out: list[TrainingRow] = []
        if args.eval_data and args.eval_every:
            self.held_out = conversations.read(args.eval_data, args.seed, held_out=True, columns=columns)
            conversations.check_sources(self.held_out, self.sampling)
            self._leave_out_repeated()
        self._warn_of_idle_flags(args)

    def load(self, row: TrainingRow) -> Sample:
        check_answerable(self.backbone, row, self.sampling.frames)
        return self.loader(row)

    def shown(self, clip: Clip) -> frozenset[int]:
        return shown_objects(self.backbone, clip, self.sampling.frames)

    @cached_property
    def places(self) -> seen.Record:
        """The training places of the folders of scenes."""
        record: seen.Record = {}
        for folder in self.folders:
            record |= seen.record_of(by_clip(read_questions(folder, "train")))
        return record

    def _leave_out_vsibench(self) -> None:
        self.left_out.update(row.source for row in self.rows if row.vsibench_room)
        self.rows = [row for row in self.rows if not row.vsibench_room]
        name, room = next(iter(self.in_vsibench.items()))
        found = f"{len(self.in_vsibench)} rows show a room that VSI-Bench asks about, as {name} shows {room}"
        if not self.rows:
            raise UserError(f"all {found}; --allow-vsibench trains on them, and spoils that score")
        ranks.say(f"{found}. They are left out; --allow-vsibench trains on them")

    def _leave_out_repeated(self) -> None:
        """A held-out row that has been trained on would flatter the model. Of scenes, so would one of its place."""
        trained_on = conversations.repeated(self.held_out, self.rows)
        scenes = [row for row in self.held_out if isinstance(row.content, Question)]
        if scenes:
            known = seen.Seen(self.places)
            places = {
                (row.source, row.question.clip.place) for row in scenes if known.shows(File(row.question.clip.folder))
            }
            trained_on |= {row.id for row in scenes if (row.source, row.question.clip.place) in places}
        if len(trained_on) == len(self.held_out):
            raise UserError("every row of --eval-data is in --data too, so none is held out")
        if trained_on:
            ranks.say(
                f"{len(trained_on)} rows of --eval-data, such as {min(trained_on)}, are in --data too, and are left out"
            )
            self.held_out = [row for row in self.held_out if row.id not in trained_on]

    def digests(self) -> dict[str, str]:
        """What tells these rows from others that are given the same --out."""
        digests = {"data": conversations.fingerprint(self.rows)}
        if questions := [row.content for row in self.rows if isinstance(row.content, Question)]:
            digests["data.scenes"] = data_digests(questions)["data.scenes"]
        return digests

    def _warn_of_idle_flags(self, args: argparse.Namespace) -> None:
        most = args.frames or conversations.VIDEO_FRAMES
        has_video = any(row.videos for row in self.rows)
        if not has_video:
            cli.no_effect(args, "--min-frames --frame-interval", "here, since no row has a video")
        elif args.min_frames > most:
            cli.no_effect(args, "--min-frames --frame-interval", f"here: --frames allows only {most} frames of a video")
        elif args.min_frames == most:
            cli.no_effect(args, "--frame-interval", f"here: every video gives {most} frames")

        has_clips = has_video or any(isinstance(row.content, Question) for row in self.rows)
        if not has_clips or any(row.images > most for row in self.rows):
            cli.no_effect(
                args, "--frames", "on a list of images, which questions may cite by number; give it as a 'video'"
            )
        for part in [*args.data, *(args.eval_data or [])]:
            if part.path.is_dir() and part.root.resolve() != part.path.parent.resolve() and ranks.RANK == 0:
                warn(f"root= has no effect on {part.path}, a folder of scenes")


# --- A folder of scenes, with its objects ---


class Scenes:
    """The folder of --data. A sample comes with the weights that pool each object's tokens."""

    def __init__(self, args: argparse.Namespace, spec: ModelSpec) -> None:
        self.backbone = spec.backbone
        self.writes_map = spec.writes_map
        self.pooling = cli.fill(Pooling, args)
        self.sampling = FrameSampling(args.frames)
        self.needs_depth = spec.backbone.needs_depth

        self.questions = conversations.read_apart(args.data, "train")
        self.held_out = read_questions(args.data, "val", may_be_empty=True) if args.eval_every else []
        if args.eval_every and not self.held_out:
            warn(f"{args.data / 'val.jsonl'} is empty, so nothing is measured during the run")
        self.left_out: Counter[str] = Counter()
        self.rows = [
            conversations.scene_row(each.id, args.data.resolve().name, args.data, each) for each in self.questions
        ]

        self.in_vsibench = {row.id: row.vsibench_room for row in self.rows if row.vsibench_room}

        clips = list(by_clip(self.questions))
        check_depth(clips, self.pooling)
        if self.needs_depth:
            points.check_any((clip.folder for clip in clips), f"--data {args.data}")
        self.others = OtherScenes(clips, clip_names, args.seed).checked() if spec.geometry_control == "other" else None

    @cached_property
    def places(self) -> seen.Record:
        return seen.record_of(by_clip(self.questions))

    def digests(self) -> dict[str, str]:
        return data_digests(self.questions)

    def sample(self, clip: Clip, question: str = "", answer: str | None = None) -> Sample:
        sample = scene_sample(self.backbone, clip, self.pooling, question, answer)
        if self.others:
            sample.geometry_frames = other_views(self.others, self.backbone, clip, self.pooling.frames)
        return sample

    def load(self, row: TrainingRow) -> Sample:
        check_answerable(self.backbone, row, self.pooling.frames)
        question = row.question
        answer = question.answer or None  # a clip with no question trains on its objects alone
        if answer and self.writes_map:
            answer = cognitive_map(question.clip, self.pooling.frames) + answer
        return self.sample(question.clip, question.text, answer)
