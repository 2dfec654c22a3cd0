"""A folder of rendered scenes, as the other four scripts read it, and the scoring of its questions."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from topofuse import folders, media
from topofuse.errors import UserError

SPLITS = ("train", "val")
DISTANCE_QUESTION = re.compile(r"Which is closer to the .+?, the (.+?) or the (.+?)\?")


@dataclass(frozen=True)
class Clip:
    """One trajectory of one scene."""

    scene_id: str
    trajectory: int
    split: str
    folder: Path  # its frames; the masks are beside it
    names: tuple[str, ...]
    coords: tuple[tuple[float, ...], ...]

    def frames(self, count: int | None) -> list[Image.Image]:
        return media.load_frames(self.folder, count)

    def masks(self, count: int | None) -> list[Image.Image]:
        """The mask of each of `frames(count)`: object index + 1, and 0 for the background."""
        files = media.frame_files(self.folder)
        paths = [self.folder.parent / "masks" / f"{files[i].stem}.png" for i in media.spaced(len(files), count)]
        masks = [media.open_image(path) for path in paths]
        for path, mask in zip(paths, masks, strict=True):
            if mask.mode not in ("L", "P", "I;16") or np.asarray(mask).max() > len(self.names):
                raise UserError(f"{path} must have one channel, with values from 0 to {len(self.names)}")
        return masks

    def first_camera(self) -> np.ndarray:
        path = self.folder.parent.parent / "scene.json"
        scene = folders.read_json(path)
        try:
            return np.array(scene["trajectories"][self.trajectory]["world_to_camera"][0], float).reshape(4, 4)
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{path} has no 4x4 world_to_camera for trajectory {self.trajectory}") from error


@dataclass(frozen=True)
class Question:
    id: str
    clip: Clip
    text: str
    answer: str
    kind: str


def floor_axes(points: np.ndarray, world_to_camera: np.ndarray) -> np.ndarray:
    """World points (n, 3) as (n, 2): how far right of the camera and ahead of it, on the floor, whatever its roll."""
    rotation = world_to_camera[:3, :3]
    eye = -rotation.T @ world_to_camera[:3, 3]
    fx, fy = rotation[2, :2] / np.linalg.norm(rotation[2, :2])
    return (points - eye)[:, :2] @ np.array([[fy, fx], [-fx, fy]])


def _question(root: Path, split: str, where: str, row: folders.Json) -> Question:
    for key in ("id", "scene_id", "image_path", "question", "answer", "kind"):
        if not isinstance(row.get(key), str | int | float) or not str(row[key]).strip():
            raise UserError(f"{where}: {key!r} is missing, empty or not text")
    try:
        trajectory, names = int(row["trajectory"]), tuple(name.strip() for name in row["object_names"])
        coords = np.array(row["object_coords"], float).reshape(len(names), 3)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{where}: needs an integer 'trajectory', 'object_names', and an x, y, z for each name in "
                        "'object_coords'") from error  # fmt: skip
    if not np.isfinite(coords).all():
        raise UserError(f"{where}: 'object_coords' holds a value that is not a finite number")
    text = {key: str(value).strip() for key, value in row.items()}
    folder = root / text["image_path"].replace("\\", "/")
    clip = Clip(text["scene_id"], trajectory, split, folder, names, tuple(map(tuple, coords.tolist())))
    return Question(text["id"], clip, text["question"], text["answer"], text["kind"])


def read(root: Path, split: str) -> list[Question]:
    """The questions of 'train', 'val' or 'all', in file order."""
    if (root / "dataset.json").exists():
        folders.read_stored(root / "dataset.json")
    questions: dict[str, Question] = {}
    for name in SPLITS if split == "all" else [split]:
        path = root / f"{name}.jsonl"
        if not path.is_file():
            raise UserError(f"--data {root} has no {path.name}; give a folder that render_scenes.py has finished")
        for line, row in folders.read_rows(path):
            where = f"{path}:{line}"
            question = _question(root, name, where, row)
            if question.id in questions:
                raise UserError(f"{where}: the id {question.id!r} is used twice")
            if not question.clip.folder.is_dir():
                raise UserError(f"{where}: the frame folder {question.clip.folder} does not exist")
            questions[question.id] = question
    if not questions:
        raise UserError(f"--data {root} has no questions in the split {split!r}")
    return list(questions.values())


def fingerprint(questions: list[Question]) -> str:
    """Names the questions and layouts, and the pixels of the first clip, which show how the set was rendered."""
    rows = [(q.id, q.text, q.answer, q.kind, q.clip.scene_id, q.clip.trajectory, q.clip.coords) for q in questions]
    return folders.digest(rows, *media.frame_files(questions[0].clip.folder))


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


def choice(question: Question, reply: str) -> str | None:
    """The option that a reply names first, or None if it names neither."""
    if question.kind == "distance_order" and (match := DISTANCE_QUESTION.fullmatch(question.text)):
        options = [_words(name) for name in match.groups()]
    elif question.kind == "relative_position":
        options = ["yes", "no"]
    else:
        raise UserError(f"question {question.id} is neither a relative_position nor a distance_order question")
    named = re.search(rf"\b({'|'.join(options)})\b", _words(reply))
    return named[1] if named else None


def score(question: Question, reply: str) -> float:
    right = choice(question, question.answer)
    if right is None:
        raise UserError(f"question {question.id}: the answer {question.answer!r} is not one of its options")
    return float(choice(question, reply) == right)
