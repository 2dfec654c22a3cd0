"""What a trainer reads: its rows, the way from a row to a sample, and what it is measured on meanwhile."""

import argparse
from collections.abc import Hashable
from functools import partial

import numpy as np
from PIL.Image import Image

from topofuse import cli
from topofuse.backbones.base import Backbone
from topofuse.common import ranks
from topofuse.common.errors import UserError, warn
from topofuse.data import conversations, points
from topofuse.data.cameras import floor_axes
from topofuse.data.conversations import Example, FrameSampling, TrainingRow
from topofuse.data.other_scenes import OtherScenes, clip_names
from topofuse.data.scenes import Clip, Question, by_clip, check_apart, data_digests, read_questions
from topofuse.geometry import Encoder
from topofuse.model.inputs import Sample, about_views, changed_since_format_1, other_views, views_of
from topofuse.model.spec import ModelSpec
from topofuse.topology.pooling import Pooling, check_depth, scene_sample


def cognitive_map(clip: Clip, frames: int | None) -> str:
    """What a `cogmap` model writes ahead of an answer: each shown object, right of the first camera, ahead, and up."""
    _, pose = clip.first_camera()
    coords = np.array(clip.coords).reshape(-1, 3)
    floor = floor_axes(coords, pose)
    lines = ""
    for index in sorted(clip.shown(clip.masks(frames)), key=lambda index: clip.names[index]):
        right, ahead = floor[index]
        lines += f"{clip.names[index]}: ({right:z.1f}, {ahead:z.1f}, {coords[index, 2]:.1f})\n"
    return lines


# --- Conversations ---


def row_read_otherwise(backbone: Backbone, row: TrainingRow, sampling: FrameSampling) -> str | None:
    """Why the model now sees a row's media otherwise than a run of format 1 did, if it does. No image is decoded."""
    try:
        example = Example(row, sampling)
        reason = changed_since_format_1(backbone, example.frames, len(example.indices), backbone.clips_as == "video")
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
        self.rows = conversations.read(args.data, args.seed)
        if not args.dry_run:  # which lists every row's faults
            conversations.check_sources(self.rows, self.sampling)
        if self.needs_depth:
            points.check_any(conversations.media_paths(self.rows), "the start of --data")
        self.load = ConversationLoader(spec, self.sampling, self.rows, args.seed, self.needs_depth)

        self.held_out: list[TrainingRow] = []
        if args.eval_data and args.eval_every:
            self.held_out = conversations.read(args.eval_data, args.seed, held_out=True)
            conversations.check_sources(self.held_out, self.sampling)
            self._warn_of_overlap()
        self._warn_of_idle_flags(args)

    def digests(self) -> dict[str, str]:
        """What tells these rows from others that are given the same --out."""
        digests = {"data": conversations.fingerprint(self.rows)}
        if questions := [row.content for row in self.rows if isinstance(row.content, Question)]:
            digests["data.scenes"] = data_digests(questions)["data.scenes"]
        return digests

    def _warn_of_overlap(self) -> None:
        def content(row: TrainingRow) -> Hashable:
            """What makes a held-out row one that has been trained on: the same text, or a scene of the same place."""
            return (row.root.resolve(), row.content.clip.place) if isinstance(row.content, Question) else row.content

        shared = set(map(content, self.held_out)).intersection(map(content, self.rows))
        seen = [row.id for row in self.held_out if content(row) in shared]
        if seen and ranks.RANK == 0:
            warn(f"{len(seen)} rows of --eval-data, such as {seen[0]}, are in --data too, so they are not held out")

    def _warn_of_idle_flags(self, args: argparse.Namespace) -> None:
        most = args.frames or conversations.VIDEO_FRAMES
        has_video = any(row.has_video for row in self.rows)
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

        self.questions = read_questions(args.data, "train")
        self.held_out = read_questions(args.data, "val", may_be_empty=True) if args.eval_every else []
        if args.eval_every and not self.held_out:
            warn(f"{args.data / 'val.jsonl'} is empty, so nothing is measured during the run")
        check_apart(args.data, self.questions + self.held_out)
        self.rows = [
            TrainingRow(each.id, args.data.resolve().name, args.data, each, each.clip) for each in self.questions
        ]

        clips = list(by_clip(self.questions))
        check_depth(clips, self.pooling)
        if self.needs_depth:
            points.check_any((clip.folder for clip in clips), f"--data {args.data}")
        self.others = OtherScenes(clips, clip_names, args.seed).checked() if spec.geometry_control == "other" else None

    def digests(self) -> dict[str, str]:
        return data_digests(self.questions)

    def sample(self, clip: Clip, question: str = "", answer: str | None = None) -> Sample:
        sample = scene_sample(self.backbone, clip, self.pooling, question, answer)
        if self.others:
            sample.geometry_frames = other_views(self.others, self.backbone, clip, self.pooling.frames)
        return sample

    def load(self, row: TrainingRow) -> Sample:
        question = row.question
        answer = question.answer or None  # a clip with no question trains on its objects alone
        if answer and self.writes_map:
            answer = cognitive_map(question.clip, self.pooling.frames) + answer
        return self.sample(question.clip, question.text, answer)
