"""A folder of rendered scenes, as the other four scripts read it, and the scoring of its questions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from topofuse import media
from topofuse.common import files, json_files, limits
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.media.images import IMAGE_SUFFIXES, frame_files, open_images, spaced

SPLITS = ("train", "val")
COLORS = {
    "red": (220, 50, 50), "green": (60, 180, 75), "blue": (60, 90, 220), "yellow": (230, 210, 50),
    "cyan": (70, 200, 220), "magenta": (200, 80, 200), "orange": (240, 140, 40), "purple": (130, 70, 180),
}  # fmt: skip
VISIBLE = 2e-4  # share of a frame that an object must fill to count as shown


@dataclass(frozen=True)
class Clip:
    """One trajectory of one scene."""

    scene_id: str
    trajectory: int
    split: str
    folder: Path  # its frames; the masks are beside it
    names: tuple[str, ...]
    coords: tuple[tuple[float, ...], ...]

    @property
    def id(self) -> str:
        return f"{self.scene_id}/t{self.trajectory}"

    def frames(self, count: int | None) -> list[Image.Image]:
        return media.load_frames(self.folder, count)

    def masks(self, count: int | None) -> list[Image.Image]:
        """The mask of each of `frames(count)`: object index + 1, and 0 for the background."""
        files = frame_files(self.folder)
        paths = [self.folder.parent / "masks" / f"{files[i].stem}.png" for i in spaced(len(files), count)]
        masks = open_images(paths)
        for path, mask in zip(paths, masks, strict=True):
            if mask.mode not in ("L", "P", "I;16") or np.asarray(mask).max() > len(self.names):
                raise UserError(f"{path} must have one channel, with values from 0 to {len(self.names)}")
        return masks

    def shown(self, masks: Sequence[Image.Image]) -> list[int]:
        return np.flatnonzero(np.any([shown_in(np.asarray(mask), len(self.names)) for mask in masks], 0)).tolist()

    def first_camera(self) -> tuple[np.ndarray, np.ndarray]:
        """The 3x3 intrinsics, and the first frame's 4x4 world-to-camera matrix."""
        path = self.folder.parent.parent / "scene.json"
        scene = json_files.read_json(path)
        try:
            cameras = scene["trajectories"][self.trajectory]
            return np.array(cameras["intrinsics"], float).reshape(3, 3), np.array(
                cameras["world_to_camera"][0], float
            ).reshape(4, 4)
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{path} has no intrinsics and world_to_camera for trajectory {self.trajectory}") from error


@dataclass(frozen=True)
class Question:
    id: str
    clip: Clip
    text: str
    answer: str
    kind: str

    @property
    def length(self) -> int:
        """A guess at the tokens of its text. The clips of one folder are equally long."""
        return len(self.text + self.answer) // 4


def shown_in(mask: np.ndarray, objects: int) -> np.ndarray:
    return np.bincount(mask[mask > 0], minlength=objects + 1)[1:] > VISIBLE * mask.size


def _question(root: Path, split: str, where: str, row: Json) -> Question:
    for key in ("id", "scene_id", "image_path", "question", "answer", "kind"):
        if not isinstance(row.get(key), str | int | float) or not str(row[key]).strip():
            raise UserError(f"{where}: {key!r} is missing, empty or not text")
    try:
        trajectory, names = int(row["trajectory"]), tuple(" ".join(name.split()) for name in row["object_names"])
        coords = np.array(row["object_coords"], float).reshape(len(names), 3)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{where}: needs an integer 'trajectory', 'object_names', and an x, y, z for each name in "
                        "'object_coords'") from error  # fmt: skip
    if not np.isfinite(coords).all():
        raise UserError(f"{where}: 'object_coords' holds a value that is not a finite number")
    if not names:
        raise UserError(f"{where}: 'object_names' is empty")
    limits.check(where, len(names), limits.OBJECTS, "objects")
    text = {key: json_files.as_id(value) for key, value in row.items()}
    folder = root / text["image_path"].replace("\\", "/")
    clip = Clip(text["scene_id"], trajectory, split, folder, names, tuple(map(tuple, coords.tolist())))
    return Question(text["id"], clip, text["question"], text["answer"], text["kind"])


def read_file(path: Path, split: str, questions: dict[str, Question]) -> list[Json]:
    """Add a file's questions to `questions`. Returns its rows."""
    if not path.is_file():
        raise UserError(f"--data {path.parent} has no {path.name}; give a folder that render_scenes.py has finished")
    rows = json_files.read_rows(path)
    for line, row in rows:
        question = _question(path.parent, split, f"{path}:{line}", row)
        if question.id in questions:
            raise UserError(f"{path}:{line}: the id {question.id!r} is used twice")
        if not question.clip.folder.is_dir():
            raise UserError(f"{path}:{line}: the frame folder {question.clip.folder} does not exist")
        questions[question.id] = question
    return [row for _, row in rows]


def check_apart(root: Path, questions: Iterable[Question]) -> None:
    splits = {(question.clip.scene_id, question.clip.split) for question in questions}
    if shared := [scene for scene, name in splits if name == "val" and (scene, "train") in splits]:
        raise UserError(f"--data {root}: scene {min(shared)} is in both train.jsonl and val.jsonl")


def read_questions(root: Path, split: str) -> list[Question]:
    """The questions of 'train', 'val' or 'all', in file order."""
    if (root / "dataset.json").exists():
        files.read_stored(root / "dataset.json")
    questions: dict[str, Question] = {}
    for name in SPLITS if split == "all" else [split]:
        read_file(root / f"{name}.jsonl", name, questions)
    if not questions:
        raise UserError(f"--data {root} has no questions in the split {split!r}")
    check_apart(root, questions.values())
    first: dict[str, Question] = {}
    for question in questions.values():
        if (other := first.setdefault(question.clip.id, question)).clip != question.clip:
            raise UserError(
                f"--data {root}: {other.id} and {question.id} have one scene_id and trajectory, but other frames or "
                "objects; give each clip of a scene its own trajectory"
            )
    return list(questions.values())


def by_clip(questions: Iterable[Question]) -> dict[Clip, list[Question]]:
    clips: dict[Clip, list[Question]] = {}
    for question in questions:
        clips.setdefault(question.clip, []).append(question)
    return clips


def fingerprint_questions(questions: list[Question]) -> str:
    """Names the questions and layouts, and every frame and mask by its size in bytes, which any edit changes."""
    rows = [(q.id, q.text, q.answer, q.kind, q.clip.scene_id, q.clip.trajectory, q.clip.coords) for q in questions]
    files = [
        sorted([*clip.folder.glob("[!.]*"), *clip.folder.parent.glob("masks/[!.]*")]) for clip in by_clip(questions)
    ]
    sizes = [[path.stat().st_size for path in paths if path.suffix.lower() in IMAGE_SUFFIXES] for paths in files]
    return files.digest(rows, sizes)
