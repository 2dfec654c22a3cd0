"""A folder of scenes, rendered or imported from scans, as the other scripts read it. docs/data.md has its layout."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from topofuse.common import files, json_files, limits
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json, as_id
from topofuse.data import cells, marks
from topofuse.media import load_frames
from topofuse.media.images import IMAGE_SUFFIXES, frame_files, open_images, spaced

SPLITS = ("train", "val")
COLORS = {
    "red": (220, 50, 50),
    "green": (60, 180, 75),
    "blue": (60, 90, 220),
    "yellow": (230, 210, 50),
    "cyan": (70, 200, 220),
    "magenta": (200, 80, 200),
    "orange": (240, 140, 40),
    "purple": (130, 70, 180),
}
SOLIDS = ("cube", "sphere", "cylinder")
SOLID_NAMES = {f"{color} {shape}" for color in COLORS for shape in SOLIDS}
VISIBLE = 2e-4  # the fraction of a frame that an object must fill to count as shown
STRUCTURE = {"wall", "walls", "floor", "floors", "ceiling", "ceilings"}

Camera = tuple[np.ndarray, np.ndarray]  # the 3x3 intrinsics and the 4x4 world-to-camera matrix


def shown_in(mask: np.ndarray, objects: int) -> np.ndarray:
    """Which objects a mask shows: bool (objects,)."""
    return np.bincount(mask[mask > 0], minlength=objects + 1)[1:] > VISIBLE * mask.size


def spots(mask: np.ndarray, objects: int) -> np.ndarray:
    """Where each object is in the picture, or NaN: (objects, 4), for x, y, its lowest y, and its log area."""
    rows, columns = np.nonzero(mask)
    owners = mask[rows, columns].astype(int) - 1
    x = (columns + 0.5) / mask.shape[1]
    y = (rows + 0.5) / mask.shape[0]

    pixels = np.bincount(owners, minlength=objects).astype(float)
    pixels[pixels == 0] = np.nan
    lowest = np.full(objects, np.nan)
    np.fmax.at(lowest, owners, y)
    centres = [np.bincount(owners, values, objects) / pixels for values in (x, y)]
    return np.column_stack([*centres, lowest, np.log(pixels / mask.size)])


def is_structure(name: str) -> bool:
    """Whether this is a part of the building, most of which is metres from its centre.

    "Wall 2" and "shower floor" are. "floor lamp" and "clock on the wall" are not.
    """
    words = re.findall(r"[^\W\d_]+", name.casefold())
    return len(words) in (1, 2) and words[-1] in STRUCTURE


def spoken(name: str) -> str:
    """An object's name as a question has it. A model takes "the picture" for the one that it is shown."""
    return "framed picture" if name.casefold() == "picture" else name


def _read_depth(path: Path) -> np.ndarray:
    (image,) = open_images([path])
    if image.mode != "I;16":
        raise UserError(f"{path} must have one channel of 16 bits, in millimetres")
    millimetres = np.asarray(image)
    missing = (millimetres == 0) | (millimetres == 65535)
    return np.where(missing, np.nan, millimetres / 1000)


@lru_cache(maxsize=4096)
def _is_empty_depth(path: Path, modified: int) -> bool:
    """`modified` makes the cache forget a file that has changed."""
    try:
        return bool(np.isnan(_read_depth(path)).all())
    except UserError:
        return False  # It is damaged, not empty. Whatever loads it says so, and skips its clip by id.


@dataclass(frozen=True)
class Clip:
    """The frames of one trajectory through one scene."""

    scene_id: str
    trajectory: int
    split: str
    folder: Path  # its frames; the masks and depth are beside it
    names: tuple[str, ...]  # of all the scene's objects, shown or not; they may repeat
    coords: tuple[tuple[float, ...], ...]
    group: str = ""  # shared by the scans of one place

    @property
    def id(self) -> str:
        return f"{self.scene_id}/t{self.trajectory}"

    @property
    def place(self) -> str:
        """The room or street that it shows. Nothing is fitted on one clip of a place and scored on another."""
        return self.group or self.scene_id

    @property
    def scene_file(self) -> Path:
        return self.folder.parent.parent / "scene.json"

    @property
    def has_depth(self) -> bool:
        """Whether any pixel of any frame has depth."""
        paths = sorted((self.folder.parent / "depth").glob("[!.]*.png"))
        return not all(_is_empty_depth(path, path.stat().st_mtime_ns) for path in paths)

    @property
    def objects(self) -> list[int]:
        """The indices of the names that the probe and the loss take as objects: no walls, floors or ceilings."""
        return [index for index, name in enumerate(self.names) if not is_structure(name)]

    @property
    def has_structure(self) -> bool:
        """Whether `objects` leaves out any of its names."""
        return any(map(is_structure, self.names))

    @property
    def has_siblings(self) -> bool:
        """Whether its scene has other clips."""
        return self.trajectory > 0 or len(list(self.folder.parent.parent.glob(f"*/{self.folder.name}"))) > 1

    # --- Pixels. Each method gives one entry for each of up to `count` evenly spaced frames; None means all. ---

    def frames(self, count: int | None) -> list[Image.Image]:
        return load_frames(self.folder, count)

    def masks(self, count: int | None) -> list[Image.Image]:
        """A mask's value is an object's index + 1, and 0 the background."""
        frames = frame_files(self.folder)
        paths = [self.folder.parent / "masks" / f"{frames[index].stem}.png" for index in spaced(len(frames), count)]
        masks = open_images(paths)
        for path, mask in zip(paths, masks, strict=True):
            if mask.mode not in ("L", "P", "I;16") or np.asarray(mask).max() > len(self.names):
                raise UserError(f"{path} must have one channel, with values from 0 to {len(self.names)}")
        return masks

    def depths(self, count: int | None) -> list[np.ndarray]:
        """Metres along the camera's axis, and NaN where that is missing. A map may be smaller than its frame."""
        if not self.has_depth:
            raise UserError(f"{self.folder.parent} has no depth")
        frames = frame_files(self.folder)
        return [self.depth_of(frames[index]) for index in spaced(len(frames), count)]

    def depth_of(self, frame: Path) -> np.ndarray:
        """The depth map of the frame in this file, as `depths` gives it."""
        return _read_depth(self.folder.parent / "depth" / f"{frame.stem}.png")

    def shown(self, masks: Sequence[Image.Image]) -> list[int]:
        """The objects that some mask shows."""
        by_frame = [shown_in(np.asarray(mask), len(self.names)) for mask in masks]
        return np.flatnonzero(np.any(by_frame, 0)).tolist()

    # --- What scene.json says ---

    def _all_cameras(self) -> list[Camera]:
        scene = json_files.read_json(self.scene_file)
        problem = f"{self.scene_file} has no intrinsics and world_to_camera for trajectory {self.trajectory}"
        try:
            trajectory = scene["trajectories"][self.trajectory]
            poses = np.array(trajectory["world_to_camera"], float).reshape(-1, 4, 4)
            intrinsics = np.array(trajectory.get("frame_intrinsics") or trajectory["intrinsics"], float)
            intrinsics = np.broadcast_to(intrinsics.reshape(-1, 3, 3), (len(poses), 3, 3))
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(problem) from error
        if not len(poses):
            raise UserError(problem)
        return list(zip(intrinsics, poses, strict=True))

    def first_camera(self) -> Camera:
        return self._all_cameras()[0]

    def cameras(self, count: int | None) -> list[Camera] | None:
        """The camera of each of `frames(count)`, or None if scene.json does not have one for every frame."""
        cameras = self._all_cameras()
        if len(cameras) != len(frame_files(self.folder)):
            return None
        return [cameras[index] for index in spaced(len(cameras), count)]

    def marks(self) -> np.ndarray:
        """The point of each mark that is drawn on its one frame: (letters, 2)."""
        problem = f"{self.scene_file} has no marks for trajectory {self.trajectory}, as x and y from 0 to 1"
        try:
            listed = json_files.read_json(self.scene_file)["trajectories"][self.trajectory]["marks"]
            points = np.array(listed, float).reshape(len(marks.LETTERS), 2)
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(problem) from error
        if not ((points >= 0) & (points < 1)).all():
            raise UserError(problem)
        return points

    def labels(self) -> list[dict[str, str]]:
        """What each object is, such as {"category": "chair"}. A rendered object's labels are its colour and shape."""
        described = json_files.read_json(self.scene_file).get("objects")
        if not isinstance(described, list) or len(described) != len(self.names):
            described = [{}] * len(self.names)
        all_solids = SOLID_NAMES.issuperset(self.names)

        labels = []
        for name, entry in zip(self.names, described, strict=True):
            given = entry.get("labels") if isinstance(entry, dict) else None
            if given and not isinstance(given, dict):
                raise UserError(f'{self.scene_file}: an object\'s "labels" must be like {{"category": "chair"}}')
            if given:
                labels.append({key: as_id(value).casefold() for key, value in given.items()})
            elif all_solids:
                color, shape = name.split()
                labels.append({"color": color, "shape": shape})
            else:
                labels.append({"category": name})
        return labels


@dataclass(frozen=True)
class Question:
    """One row of train.jsonl or val.jsonl. A clip that has no question has one row with no text and no answer."""

    id: str
    clip: Clip
    text: str
    answer: str
    kind: str
    options: tuple[str, ...] = ()  # if the row lists them

    @property
    def length(self) -> int:
        """A guess at the tokens of its text. The clips of one folder are about equally long."""
        return len(self.text + self.answer) // 4

    @property
    def pointers(self) -> list[tuple[int, int]]:
        """For each cell or mark that it points at, the last character of its name, and its index."""
        if self.kind == marks.KIND:
            return marks.mentions(self.text)
        return cells.mentions(self.text) if self.kind == cells.KIND else []


def is_rendered(clips: Iterable[Clip]) -> bool:
    """Whether these are all scenes of cubes, spheres and cylinders on one floor, as render_scenes.py makes them."""
    for clip in {clip.scene_id: clip for clip in clips}.values():
        if not clip.names or any(labels.keys() != {"color", "shape"} for labels in clip.labels()):
            return False
    return True


# --- Reading the rows ---


def _text(row: Json, key: str, where: str) -> str:
    return as_id(json_files.scalar(row.get(key), f"{where}: {key!r}"))


def _clip(root: Path, split: str, row: Json, where: str) -> Clip:
    scene_id = _text(row, "scene_id", where)
    folder = root / _text(row, "image_path", where).replace("\\", "/")
    group = "" if row.get("group") in (None, "") else _text(row, "group", where)
    try:
        trajectory = int(row["trajectory"])
        names = tuple(" ".join(name.split()) for name in row["object_names"])
        coords = np.array(row["object_coords"], float).reshape(len(names), 3)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        needs = "an integer 'trajectory', 'object_names', and an x, y, z for each name in 'object_coords'"
        raise UserError(f"{where}: needs {needs}") from error
    if not np.isfinite(coords).all():
        raise UserError(f"{where}: 'object_coords' holds a value that is not a finite number")
    limits.check(where, len(names), limits.SCAN_OBJECTS, "objects")
    return Clip(scene_id, trajectory, split, folder, names, tuple(map(tuple, coords.tolist())), group)


def _question(root: Path, split: str, row: Json, where: str) -> Question:
    name = _text(row, "id", where)
    clip = _clip(root, split, row, where)
    if "question" in row and row["question"] is None and row.get("answer") is None:
        return Question(name, clip, text="", answer="", kind="")

    listed = row.get("options") or []
    if not isinstance(listed, list):
        raise UserError(f"{where}: 'options' must be a list")
    options = tuple(as_id(json_files.scalar(option, f"{where}: 'options'")) for option in listed)
    text = _text(row, "question", where)
    return Question(name, clip, text, _text(row, "answer", where), _text(row, "kind", where), options)


def read_file(path: Path, split: str, questions: dict[str, Question], need_frames: bool = True) -> list[Json]:
    """Add a file's questions to `questions`, by id. Returns its rows."""
    if not path.is_file():
        advice = "give a folder that render_scenes.py or import_scans.py has finished"
        raise UserError(f"--data {path.parent} has no {path.name}; {advice}")
    rows = json_files.read_rows(path)
    for line, row in rows:
        where = f"{path}:{line}"
        question = _question(path.parent, split, row, where)
        if question.id in questions:
            raise UserError(f"{where}: the id {question.id!r} is used twice")
        if need_frames and not question.clip.folder.is_dir():
            raise UserError(f"{where}: the frame folder {question.clip.folder} does not exist")
        questions[question.id] = question
    return [row for _, row in rows]


def check_apart(root: Path, questions: Iterable[Question]) -> None:
    """Refuse a scene, or a place, that is in both splits."""
    clips = by_clip(questions)
    for what, attribute in (("scene", "scene_id"), ("the group", "place")):
        train = {getattr(clip, attribute) for clip in clips if clip.split == "train"}
        val = {getattr(clip, attribute) for clip in clips if clip.split == "val"}
        if train & val:
            raise UserError(f"--data {root}: {what} {min(train & val)} is in both train.jsonl and val.jsonl")


def read_questions(root: Path, split: str, may_be_empty: bool = False) -> list[Question]:
    """The rows of 'train', 'val' or 'all', in file order."""
    if (root / "dataset.json").exists():
        files.read_stored(root / "dataset.json")  # refuses a later format
    questions: dict[str, Question] = {}
    for name in SPLITS if split == "all" else [split]:
        read_file(root / f"{name}.jsonl", name, questions)
    if not questions and not may_be_empty:
        raise UserError(f"--data {root} has no questions in the split {split!r}")
    check_apart(root, questions.values())

    # The rows about one clip must all describe it alike.
    first_of: dict[str, Question] = {}
    for question in questions.values():
        first = first_of.setdefault(question.clip.id, question)
        if first.clip != question.clip:
            raise UserError(
                f"--data {root}: {first.id} and {question.id} have one scene_id and trajectory, but other frames or "
                "objects; give each clip of a scene its own trajectory"
            )
    return list(questions.values())


def by_clip(questions: Iterable[Question]) -> dict[Clip, list[Question]]:
    clips: dict[Clip, list[Question]] = {}
    for question in questions:
        clips.setdefault(question.clip, []).append(question)
    return clips


# --- Telling one data set from another ---


def _image_sizes(*folders: Path) -> list[int]:
    """An image is known by its size in bytes, which nearly any edit changes."""
    paths = sorted(path for folder in folders for path in folder.glob("[!.]*"))
    return [path.stat().st_size for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]


def fingerprint_questions(questions: Sequence[Question]) -> str:
    """Names the questions, the objects' places, and the frames and masks."""
    rows = [(q.id, q.text, q.answer, q.kind, q.clip.scene_id, q.clip.trajectory, q.clip.coords) for q in questions]
    sizes = [_image_sizes(clip.folder, clip.folder.parent / "masks") for clip in by_clip(questions)]
    return files.digest(rows, sizes)


def data_digests(questions: Sequence[Question]) -> dict[str, str]:
    """What an output folder records of its --data. The second digest covers all that the first leaves out."""
    clips = by_clip(questions)
    details = [(clip.names, clip.place, _image_sizes(clip.folder.parent / "depth")) for clip in clips]
    scene_files = [path for path in dict.fromkeys(clip.scene_file for clip in clips) if path.is_file()]
    scenes = [files.digest(json_files.read_json(path)) for path in scene_files]  # the cameras and labels
    options = [question.options for question in questions]
    return {"data": fingerprint_questions(questions), "data.scenes": files.digest(details, scenes, options)}
