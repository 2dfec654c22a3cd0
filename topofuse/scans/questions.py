"""Questions whose answers follow from geometry, by VSI-Bench's definitions, and four kinds for single views.

Each kind is a function that yields the fair questions about one clip, in a random order. A fair question names only
objects that are unambiguous and shown, and is no near-tie. `candidates` gathers them for a clip, and
`Balance` picks among those, so that no kind and no answer takes over a split, and so that place and size in the
picture do not tell what is nearer.
"""

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.random import Generator

from topofuse.common.json_files import Json
from topofuse.data import cells, marks
from topofuse.data.cameras import eye_of, to_camera
from topofuse.data.scenes import shown_in, spots
from topofuse.scans import boxes, rooms
from topofuse.scans.boxes import Box
from topofuse.scans.rooms import Room

T = TypeVar("T")

LEAST_DISTANCE = 0.2  # metres, for a distance to be asked
GAP_MARGIN = 0.15  # metres between any two of the gaps that a relative distance compares
DIRECTION_GAPS = (0.3, 5.0)  # metres between any two objects of a direction question
DIRECTION_MARGIN = 10  # degrees between a bearing and the edge of its sector
VIEW_MARGIN = 0.3  # metres sideways, or in distance from the camera
VIEW_ANGLE = 5  # degrees between two objects in the image
STRONG_CUES = (0.2, 0.2, 1.5)  # differences in height and lowest point, as fractions of the picture, and in log area
DEPTH_MARGIN = 1.2  # the ratio of the depths of two cells, or marks
REWEIGHTINGS = 8
ANSWER_CHARACTERS = 100  # so that a short reply can hold the answer
DRAWS = 240  # most combinations of objects that are tried for one kind in one clip
LEAD = 2  # An option stops being picked as the right one once it leads its kind's rarest by this many questions.
NO_QUESTION = {"question": None, "answer": None, "kind": None}

DIRECTION_CHOICES = {
    "easy": "to my left or to my right?",
    "medium": "to my left, right, or back? It is to my back if I would have to turn at least 135 degrees to face it.",
    "hard": "to my front-left, front-right, back-left, or back-right?",
}


@dataclass
class Seen:
    """What the frames of one clip show. Objects are known by their index."""

    cameras: list[np.ndarray] = field(default_factory=list)  # a 4x4 world-to-camera matrix for each frame
    first_shown: dict[int, int] = field(default_factory=dict)  # the first frame in which an object counts as shown
    first_glimpse: dict[int, int] = field(default_factory=dict)  # the first frame in which it has any pixel
    mask: np.ndarray | None = None  # of the last frame, for questions about a single view
    depth: np.ndarray | None = None
    marks: np.ndarray | None = None  # their points, if any were drawn

    def add(self, mask: np.ndarray, world_to_camera: np.ndarray, depth: np.ndarray | None = None) -> None:
        self.mask = mask
        self.depth = depth
        frame = len(self.cameras)
        self.cameras.append(world_to_camera)
        pixels = np.bincount(mask[mask > 0])[1:]
        for index in np.flatnonzero(pixels).tolist():
            self.first_glimpse.setdefault(index, frame)
        for index in np.flatnonzero(shown_in(mask, len(pixels))).tolist():
            self.first_shown.setdefault(index, frame)


@dataclass(frozen=True)
class Candidate:
    text: str
    answer: str
    about: Collection[str]  # Two questions of one kind that are about the same names ask the same thing.
    options: Sequence[str] = ()
    cues: Sequence[int] = ()  # each flat cue: 1 if it speaks for the answer, 2 if strongly, negative if against


def _draws(rng: Generator, items: Sequence[T], count: int) -> Iterator[list[T]]:
    """Ordered choices of `count` items, in a random order. They are all there are, if that is at most DRAWS."""
    if math.perm(len(items), count) <= DRAWS:
        choices = list(itertools.permutations(items, count))
        for number in rng.permutation(len(choices)):
            yield list(choices[number])
    else:
        for _ in range(DRAWS):
            yield [items[number] for number in rng.choice(len(items), count, replace=False)]


def _nameable(room: Room, seen: Seen) -> list[int]:
    """The shown objects that "the <name>" can only mean."""
    return [index for index in room.unique if index in seen.first_shown]


def _comparable(room: Room, seen: Seen) -> list[str]:
    """The shown names that may stand for all their instances. In an incomplete list, only unique names may."""
    names = []
    for name, indices in room.instances.items():
        is_shown = any(index in seen.first_shown for index in indices)
        if is_shown and (room.complete or len(indices) == 1):
            names.append(name)
    return names


# --- Numbers ---


def count(room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    if not room.complete:
        return
    for (name,) in _draws(rng, list(room.categories), 1):
        indices = room.categories[name]
        if len(indices) >= 2 and all(index in seen.first_shown for index in indices):
            yield Candidate(f"How many {name}(s) are in this scene? Answer with a number.", str(len(indices)), [name])


def size(room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    for (index,) in _draws(rng, _nameable(room, seen), 1):
        if room.centimetres(index) >= 1:
            name = room.name(index)
            text = (
                f"What is the length of the longest dimension (length, width, or height) of the {name}, "
                "measured in centimeters? Answer with a number."
            )
            yield Candidate(text, str(room.centimetres(index)), [name])


def distance(room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    boxed = list(filter(room.has_box, _nameable(room, seen)))
    for first, second in _draws(rng, boxed, 2):
        gap = room.gap(first, second)
        if gap >= LEAST_DISTANCE:
            names = [room.name(first), room.name(second)]
            text = (
                f"Measuring from the closest point of each object, what is the distance between the {names[0]} "
                f"and the {names[1]} (in meters)? Answer with a number."
            )
            yield Candidate(text, f"{gap:.1f}", names)


# --- Choices ---


def relative_distance(room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    boxed = [name for name in _comparable(room, seen) if all(map(room.has_box, room.instances[name]))]
    for anchor_name, *names in _draws(rng, boxed, 5):
        anchor = room.instances[anchor_name][0]
        if anchor not in room.unique:
            continue
        nearest = [room.nearest(anchor, room.instances[name]) for name in names]
        if not all(index in seen.first_shown for index in nearest):
            continue
        gaps = [room.gap(anchor, index) for index in nearest]
        if min(gaps) < GAP_MARGIN or np.diff(sorted(gaps)).min() <= GAP_MARGIN:
            continue
        text = (
            f"Measuring from the closest point of each object, which of these objects ({', '.join(names)}) "
            f"is the closest to the {anchor_name}?"
        )
        answer = names[int(np.argmin(gaps))]
        yield Candidate(text, answer, [f"near {anchor_name}", answer], names)


def relative_direction(level: str, room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    options = [answer for answer, _, _ in rooms.SECTORS[level]]
    for trio in _draws(rng, _nameable(room, seen), 3):
        standing, facing, target = trio
        bearing = room.bearing(standing, facing, room.centre(target))
        answer, margin = rooms.direction(bearing, level)
        if margin < DIRECTION_MARGIN:
            continue
        if level == "easy" and rooms.direction(bearing, "medium")[0] == "back":
            continue

        # A long object can have its centre in one sector and much of itself in another.
        astray = 0
        for corner in room.box(target).corners():
            if rooms.direction(room.bearing(standing, facing, corner), level)[0] != answer:
                astray += 1
        if astray > 2 or not _well_spaced(room, trio):
            continue

        names = [room.name(index) for index in trio]
        text = f"If I am standing by the {names[0]} and facing the {names[1]}, is the {names[2]} "
        yield Candidate(text + DIRECTION_CHOICES[level], answer, [f"by {names[0]}", *names[1:]], options)


def _well_spaced(room: Room, indices: Sequence[int]) -> bool:
    least, most = DIRECTION_GAPS
    for first, second in itertools.combinations(indices, 2):
        on_floor = math.dist(room.centre(first)[:2], room.centre(second)[:2])  # A lamp above a table has no bearing.
        if on_floor < least or not least <= room.gap(first, second) <= most:
            return False
    return True


def appearance_order(room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    shown = {}
    glimpsed = {}
    for name in _comparable(room, seen):
        shown[name] = min(seen.first_shown.get(index, math.inf) for index in room.instances[name])
        glimpsed[name] = min(seen.first_glimpse.get(index, math.inf) for index in room.instances[name])

    for names in _draws(rng, list(shown), 4):
        # The order must not depend on how many pixels make an appearance.
        order = sorted(names, key=shown.__getitem__)
        if any(glimpsed[later] <= shown[earlier] for earlier, later in itertools.pairwise(order)):
            continue
        answer, *wrong = map(", ".join, itertools.permutations(order))
        options = [wrong[number] for number in rng.choice(len(wrong), 3, replace=False)]
        options.insert(rng.integers(4), answer)
        text = f"In which order do these objects first appear in the video: {'; or '.join(options)}?"
        yield Candidate(text, answer, names, options)


# --- Single views ---


def left_right(room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    if len(seen.cameras) != 1:
        return
    for pair in _draws(rng, _nameable(room, seen), 2):
        centres = np.stack([room.centre(index) for index in pair])
        x, _, depth = to_camera(centres, seen.cameras[0]).T
        angles = np.degrees(np.arctan2(x, depth))

        # Perspective can swap two objects' sides, so the image and the room have to agree.
        side = np.sign(x[0] - x[1])
        if depth.min() <= 0 or abs(x[0] - x[1]) < VIEW_MARGIN or side * (angles[0] - angles[1]) < VIEW_ANGLE:
            continue
        names = [room.name(index) for index in pair]
        text = f"Seen from the camera, is the {names[0]} to the left or to the right of the {names[1]}?"
        yield Candidate(text, "right" if side > 0 else "left", names, ["left", "right"])


def _graded(ahead: np.ndarray) -> list[int]:
    """A candidate's cues, from how far the nearer thing is ahead in the first few of STRONG_CUES' measures."""
    is_strong = np.abs(ahead) > STRONG_CUES[: len(ahead)]
    return (np.sign(ahead) * (1 + is_strong)).astype(int).tolist()


def nearer_to_camera(room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    if len(seen.cameras) != 1:
        return
    camera = seen.cameras[0]
    eye = Box(eye_of(camera), np.zeros(3), np.eye(3))
    in_picture = None if seen.mask is None else spots(seen.mask, max(seen.first_glimpse, default=0) + 1)
    for pair in _draws(rng, _nameable(room, seen), 2):
        near, far = sorted(pair, key=lambda index: math.dist(room.centre(index), eye.centre))
        margin = math.dist(room.centre(far), eye.centre) - math.dist(room.centre(near), eye.centre)

        # "Nearer" may be read by centres, by depth or by closest points, so all three have to agree.
        if margin < VIEW_MARGIN or (room.centre(far) - room.centre(near)) @ camera[2, :3] <= 0:
            continue
        if boxes.gap(eye, room.box(near)) >= boxes.gap(eye, room.box(far)):
            continue
        names = [room.name(index) for index in pair]
        text = f"Which is nearer to the camera, the {names[0]} or the {names[1]}?"
        # A near thing tends to be lower in the picture, to reach lower, and to be larger.
        cues = [] if in_picture is None else _graded(in_picture[near, 1:] - in_picture[far, 1:])
        yield Candidate(text, room.name(near), names, names, cues)


def nearer_mark(room: Room, seen: Seen, rng: Generator) -> Iterator[Candidate]:
    if seen.marks is None or seen.depth is None:
        return
    depths = marks.log_depths(seen.depth, seen.marks)
    for pair in _draws(rng, range(len(depths)), 2):
        near, far = sorted(pair, key=depths.__getitem__)
        if depths[far] - depths[near] >= math.log(DEPTH_MARGIN):
            letters = [marks.LETTERS[mark] for mark in pair]
            answer = marks.OPTIONS[pair.index(near)]
            cues = _graded(seen.marks[near, 1:] - seen.marks[far, 1:])  # of a mark, only its height
            yield Candidate(marks.question(*pair), answer, letters, marks.OPTIONS, cues)


ASKERS: dict[str, Callable[[Room, Seen, Generator], Iterator[Candidate]]] = {
    "count": count,
    "size": size,
    "distance": distance,
    "relative_distance": relative_distance,
    "direction_easy": partial(relative_direction, "easy"),
    "direction_medium": partial(relative_direction, "medium"),
    "direction_hard": partial(relative_direction, "hard"),
    "appearance_order": appearance_order,
    "left_right": left_right,
    "nearer_to_camera": nearer_to_camera,
    marks.KIND: nearer_mark,
}
KINDS = [*ASKERS, cells.KIND]
UNMARKED_KINDS = [kind for kind in KINDS if kind != marks.KIND]


# --- Which of two cells is nearer. A view has some thousand such questions, so its one candidate lists the depths ---


def _nearer_than(candidate: Json) -> np.ndarray:
    """Whether one cell is clearly nearer than another: bool (64, 64)."""
    depths = np.array(candidate["log_depths"], float)
    return depths[:, None] + math.log(DEPTH_MARGIN) <= depths


def _about_cells(near: int, far: int) -> list[Json]:
    """The pair asked about in both orders."""
    shared = {"kind": cells.KIND, "about": f"{near} {far}", "options": ["yes", "no"]}
    return [
        {"question": cells.question(near, far), "answer": "yes"} | shared,
        {"question": cells.question(far, near), "answer": "no"} | shared,
    ]


def _pair_weights(views: Sequence[Json]) -> np.ndarray:
    """How likely each (near, far) pair of cells is to be drawn, so that over these views the reverse is as common.

    A pair that is drawn n times, where its reverse is drawn m times, is weighted by min(1, m / n). Every view gives
    equally many questions, which shifts those counts again, so this is repeated.
    """
    weights = np.ones((cells.SIDE**2,) * 2)
    for _ in range(REWEIGHTINGS):
        drawn = np.full_like(weights, 1e-6)  # a pair that is never reversed keeps a trace of weight
        for view in views:
            offered = weights * _nearer_than(view)
            drawn += offered / offered.sum()
        weights *= np.minimum(1, drawn.T / drawn)
    return weights


def _draw_cells(view: Json, weights: np.ndarray, count: int, rng: Generator) -> list[Json]:
    offered = (weights * _nearer_than(view)).ravel()
    count = min(count, int(np.count_nonzero(offered)))
    pairs = rng.choice(len(offered), count, replace=False, p=offered / offered.sum())
    drawn = []
    for pair in pairs.tolist():
        drawn += _about_cells(*divmod(pair, len(weights)))[:: rng.choice([1, -1])]
    return drawn


# --- Choosing what to ask ---


def candidates(room: Room, seen: Seen, kinds: Collection[str], most: int, seed: Sequence[int]) -> list[Json]:
    """Fair questions about one clip: of each kind, up to `most` for each option that can be the right one."""
    rows = []
    for number, (kind, ask) in enumerate(ASKERS.items()):
        if kind not in kinds:
            continue
        kept: Counter[int | None] = Counter()
        known = set()
        for candidate in ask(room, seen, np.random.default_rng([*seed, number])):
            right = candidate.options.index(candidate.answer) if candidate.options else None
            about = "; ".join(sorted(candidate.about))
            if kept[right] == most or (about, right) in known or len(candidate.answer) > ANSWER_CHARACTERS:
                continue
            kept[right] += 1
            known.add((about, right))
            row: Json = {"question": candidate.text, "answer": candidate.answer, "kind": kind, "about": about}
            if candidate.options:
                row["options"] = list(candidate.options)
            if candidate.cues:
                row["cues"] = list(candidate.cues)
            rows.append(row)
            if kept.total() == most * max(len(candidate.options), 1):
                break

    if cells.KIND in kinds and len(seen.cameras) == 1 and seen.depth is not None:
        depths = cells.log_depths(seen.depth).round(4).tolist()
        view = {"kind": cells.KIND, "log_depths": [None if math.isnan(depth) else depth for depth in depths]}
        if _nearer_than(view).any():
            rows.append(view)
    return rows


def every_question(candidate: Json) -> list[Json]:
    """The fields of each row that a candidate can become."""
    if candidate["kind"] != cells.KIND:
        return [as_asked(candidate)]
    pairs = np.argwhere(_nearer_than(candidate)).tolist()
    return [as_asked(question) for near, far in pairs for question in _about_cells(near, far)]


def as_asked(candidate: Json) -> Json:
    """The fields that a candidate gives its row."""
    return {key: value for key, value in candidate.items() if key not in ("about", "cues")}


class Balance:
    """Picks the questions of one split, so that its kinds and its right answers are spread evenly.

    A clip often cannot offer every answer: few rooms have something behind each object. So the clips are taken in
    turn, and each makes up for what the earlier ones lacked. `split` has the candidates of all its clips.
    """

    def __init__(self, split: Iterable[list[Json]] = (), seed: int = 0) -> None:
        self.seed = seed
        self.pair_weights = _pair_weights([each for of_clip in split for each in of_clip if each["kind"] == cells.KIND])
        self.cues: Counter[tuple[int, ...]] = Counter()
        self.kinds: Counter[str] = Counter()
        self.right_options: Counter[tuple[str, int]] = Counter()  # by kind, and by the right option's index
        self.answers: Counter[tuple[str, str]] = Counter()  # by kind, and by the answer's text

    def rows(self, clip: Json, candidates: list[Json], most: int) -> list[Json]:
        """The rows of one clip, each with the fields of `clip`. A clip with no question still gets one."""
        name = f"{clip['scene_id']}_t{clip['trajectory']}"
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        fair = []
        for each in candidates:
            fair += _draw_cells(each, self.pair_weights, most, rng) if each["kind"] == cells.KIND else [each]

        picked = self._pick(fair, most) or [NO_QUESTION]
        return [{"id": f"{name}_q{number}"} | as_asked(question) | clip for number, question in enumerate(picked)]

    def _pick(self, candidates: list[Json], most: int) -> list[Json]:
        picked: list[Json] = []
        while len(picked) < most:
            allowed = [
                question for question in candidates if max(self._lead(question), self._cue_lead(question)) < LEAD
            ]
            if not allowed:
                break
            kinds_here = Counter(question["kind"] for question in picked)
            best = min(allowed, key=partial(self._commonness, kinds_here))
            picked.append(best)

            kind = best["kind"]
            self.kinds[kind] += 1
            self.answers[kind, best["answer"]] += 1
            self.cues[tuple(best.get("cues", ()))] += 1
            if "options" in best:
                self.right_options[kind, best["options"].index(best["answer"])] += 1

            # The same thing is not asked twice about one clip.
            candidates = [other for other in candidates if (other["kind"], other["about"]) != (kind, best["about"])]
        return picked

    def _lead(self, question: Json) -> int:
        """How much more often its right option has been right than the rarest one. A number has no options."""
        if "options" not in question:
            return 0
        options = question["options"]
        counts = [self.right_options[question["kind"], index] for index in range(len(options))]
        return counts[options.index(question["answer"])] - min(counts)

    def _cue_lead(self, question: Json) -> int:
        """How much more often the picture's cues have stood to the answer as they do here, than the other way round."""
        cues = question.get("cues", ())
        return self.cues[tuple(cues)] - self.cues[tuple(-cue for cue in cues)]

    def _commonness(self, kinds_here: Counter[str], question: Json) -> tuple[int, int, int, int]:
        """Kinds that this clip lacks come first, then those that the split lacks, then the rarest answers."""
        kind = question["kind"]
        return kinds_here[kind], self.kinds[kind], self._lead(question), self.answers[kind, question["answer"]]
