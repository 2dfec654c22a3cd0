"""Render synthetic 3D scenes with questions about them: Appendix A of the topology paper.

Cubes, spheres and cylinders stand on a floor, and a camera flies round them or walks among them. Rays give exact
occlusion, masks and depth. Writes DATA/scenes/<id>/ (scene.json, and frames and masks per trajectory), the questions
in DATA/train.jsonl and DATA/val.jsonl, which share no scene, and contact_sheet.png to look at.

    python render_scenes.py --out data/synspat --scenes 1000
    python render_scenes.py --out data/small --scenes 16 --frames 2 --trajectories 1
"""

import argparse
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from topofuse import cli, media
from topofuse.common import files, json_files, limits, outputs
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.ranks import end_with_parent
from topofuse.data import answers, cells
from topofuse.data.answers import RELATIONS
from topofuse.data.cameras import eye_of, floor_axes, project
from topofuse.data.scenes import COLORS, shown_in
from topofuse.media.images import frame_files, open_images
from topofuse.scans.boxes import Box
from topofuse.scans.questions import UNMARKED_KINDS, Balance, Seen, candidates
from topofuse.scans.raycast import Solid, intrinsics, render
from topofuse.scans.rooms import Room
from topofuse.scans.scan import Thing

# --- Settings ---

SHAPES = ("cube", "sphere", "cylinder")
SIZES = (0.4, 0.6, 0.8)  # radius or half-edge
FLOOR = 4.0  # Objects stay within [-FLOOR, FLOOR] in x and y.
GAP = 0.2  # least distance between two objects, edge to edge
NEAR_TIE = 0.3  # No question turns on a smaller difference than this.
ANCHORS: dict[str, list[tuple[float, ...]]] = {
    "circle8": [(2.4 * math.cos(k * math.pi / 4), 2.4 * math.sin(k * math.pi / 4)) for k in range(8)],
    "grid3x3": list(itertools.product((-1.6, 0.0, 1.6), repeat=2)),
}
SCENE_ATTEMPTS = 100
PATH_ATTEMPTS = 40
SWAP_ATTEMPTS = 1000
SHEET_SCENES = 6

# The form of a question: its relation, or None for a distance, and whether its first option is the right one.
Form = tuple[str | None, bool]


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__, manifest="dataset.json")
    add = parser.add_argument
    add("--out", type=Path, required=True, help="folder to write")
    add("--scenes", type=cli.number(int, 2, limits.SCENES), default=1000, help="how many")
    add(
        "--val-share", type=cli.FRACTION, default=0.1, help="the last ones are validation; each split gets at least one"
    )
    add("--frames", type=cli.number(int, 1, 1000), default=16, help="frames per trajectory")
    add("--size", type=cli.number(int, 16, 4096), default=448, help="side of a frame in pixels")
    add("--trajectories", type=cli.number(int, 1, 64), default=4, help="camera paths per scene")
    add("--camera", choices=["free6dof", "orbit", "walk"], default="free6dof", help="how the camera moves")
    add("--layout", choices=["random", *ANCHORS], default="random", help="where objects stand")
    add(
        "--objects",
        type=cli.number(int, 3, 24),
        nargs=2,
        metavar=("MIN", "MAX"),
        help="per scene (default: 3 to 8, or one on every anchor of a layout)",
    )
    add("--depth", action="store_true", help="also write 16-bit depth, in thousandths of a unit")
    add("--counterfactuals", type=cli.COUNT, default=0, help="scenes to render again, colours or places swapped")
    add("--questions", type=cli.number(int, 1, 1000), default=5, help="per clip: one trajectory of one scene")
    add(
        "--kinds",
        nargs="+",
        choices=UNMARKED_KINDS,
        metavar="KIND",
        help=f"of question, from {', '.join(UNMARKED_KINDS)} "
        "(default: the paper's relative_position and distance_order)",
    )
    add("--seed", type=cli.COUNT, default=0, help="the same seed gives the same files")
    add("--workers", type=cli.COUNT, default=os.cpu_count(), help="processes; the output does not depend on it")
    args = parser.parse_args(argv)

    if cells.KIND in (args.kinds or []) and args.frames == 1:
        args.depth = True
    anchors = len(ANCHORS.get(args.layout, []))
    if args.objects is None:
        args.objects = [anchors, anchors] if anchors else [3, 8]
    fewest, most = args.objects
    if anchors and most > anchors:
        parser.error(f"--layout {args.layout} has room for {anchors} objects")
    if fewest > most:
        parser.error("--objects takes MIN and then MAX")
    return args


# --- Objects ---


def reach(shape: str, size: float) -> float:
    """The radius of the footprint. A cube's is at its corners."""
    return size * math.sqrt(2) if shape == "cube" else size


def place_objects(rng: np.random.Generator, count: int, layout: str) -> list[Solid] | None:
    """Distinct colour-shape pairs, on anchors or at uniformly random places. None if the floor fills up first."""
    identities = list(itertools.product(COLORS, SHAPES))
    anchors = ANCHORS.get(layout)
    most_reach = math.inf
    if anchors:  # Objects on neighbouring anchors must keep the gap.
        most_reach = (math.dist(anchors[0], anchors[1]) - GAP) / 2

    solids: list[Solid] = []
    for index in rng.permutation(len(identities))[:count]:
        color, shape = identities[index]
        sizes = [size for size in SIZES if reach(shape, size) < most_reach]
        size = float(rng.choice(sizes))

        # Draw many spots (m, 2), and take the first that is clear of every earlier object.
        spots = rng.permutation(anchors) if anchors else rng.uniform(size - FLOOR, FLOOR - size, (200, 2))
        spots = spots.round(3)
        for other in solids:
            least = reach(shape, size) + reach(other.shape, other.size) + GAP
            distances = np.linalg.norm(spots - other.world_position[:2], axis=1)
            spots = spots[distances > least]
        if not len(spots):
            return None
        x, y = spots[0].tolist()
        solids.append(Solid(f"{color} {shape}", shape, color, size, (x, y, size)))
    return solids


def positions(solids: list[Solid]) -> np.ndarray:
    return np.array([solid.world_position for solid in solids])  # (n, 3)


def reaches(solids: list[Solid]) -> np.ndarray:
    return np.array([reach(solid.shape, solid.size) for solid in solids])  # (n,)


def clearance(solids: list[Solid], points: np.ndarray) -> np.ndarray:
    """The distance on the floor from each point (m, 2) to the edge of each object: (m, n)."""
    to_centres = np.linalg.norm(points[:, None] - positions(solids)[:, :2], axis=2)
    return to_centres - reaches(solids)


# --- Cameras ---


def look_at(eye: np.ndarray, target: np.ndarray, roll: float) -> np.ndarray:
    """The 4x4 world-to-camera matrix. The camera has x right, y down and z forward."""
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.array([forward[1], -forward[0], 0]) / np.linalg.norm(forward[:2])
    down = np.cross(forward, right)
    matrix = np.eye(4)
    matrix[0, :3] = math.cos(roll) * right + math.sin(roll) * down
    matrix[1, :3] = math.cos(roll) * down - math.sin(roll) * right
    matrix[2, :3] = forward
    matrix[:3, 3] = -matrix[:3, :3] @ eye
    return matrix


def smooth_noise(rng: np.random.Generator, time: np.ndarray, peak: float) -> np.ndarray:
    """Three sines of 1, 2 and 3 cycles, weighted 1/k. The peak is that of the whole curve, not of the frames on it."""
    cycles = np.arange(1, 4)
    phases = rng.uniform(0, 2 * np.pi, 3)
    times = np.append(time, np.linspace(0, 1, 256))  # The added times are there to find the peak.
    sines = np.sin(2 * np.pi * cycles * times[:, None] + phases) / cycles  # (times, 3)
    wave = sines.sum(1)
    return peak * wave[: len(time)] / np.abs(wave).max()


def aim(eye: np.ndarray, target: np.ndarray, roll: float, solids: list[Solid]) -> np.ndarray:
    """Look at the target. If that shows no object's centre, repair it by sliding towards the nearest object."""
    centres = positions(solids)
    nearest = centres[np.linalg.norm(centres - target, axis=1).argmin()]
    for fraction in (0, 0.25, 0.5, 0.75, 1):
        camera = look_at(eye, target + fraction * (nearest - target), roll)
        x, y, depth = project(centres, intrinsics(2), camera).T  # A frame of side 2 has its middle at (1, 1).
        in_view = (depth > 0) & (np.abs(x - 1) < 1) & (np.abs(y - 1) < 1)
        if in_view.any():
            break
    return camera


def fly(rng: np.random.Generator, solids: list[Solid], trajectory: int, frames: int, free: bool) -> np.ndarray:
    """Orbit: a level arc of 180 degrees. Free6DoF: one of 220, on which eye, look-at point and roll all drift."""
    time = np.linspace(0, 1, frames)
    quarter = trajectory % 4  # of the circle, in which the arc starts
    sense = -1 if quarter % 2 else 1
    if free:
        arc = 220
        radius = 7.5 + quarter
        altitude = 2.8 + quarter
    else:
        arc = 180
        radius = rng.choice([8.0, 9.0])
        altitude = rng.choice([3.5, 4.5])

    def drift(peak: float) -> np.ndarray:
        return smooth_noise(rng, time, peak if free else 0.0)  # (frames,)

    angles = np.radians(90 * quarter + sense * arc * time)
    radii = radius + drift(1.0)
    altitudes = altitude + drift(0.8)
    eyes = np.stack([radii * np.cos(angles), radii * np.sin(angles), altitudes], 1)  # (frames, 3)
    eyes += np.stack([drift(1.2), drift(1.2), drift(1.2)], 1)
    targets = np.stack([drift(1.5), drift(1.5), 0.5 + drift(0.4)], 1)
    rolls = np.radians(drift(20))
    return np.stack([aim(eyes[frame], targets[frame], rolls[frame], solids) for frame in range(frames)])


def walk(rng: np.random.Generator, solids: list[Solid], frames: int) -> np.ndarray | None:
    """A person among the objects, at eye height 1.5.

    A step that would come within 0.6 of an object or 0.3 of the floor's edge is repaired by the smallest turn that
    frees it. Returns None if no turn of up to 90 degrees does.
    """

    def is_free(points: np.ndarray) -> np.ndarray:
        clear_of_objects = clearance(solids, points).min(1) > 0.6
        on_floor = np.abs(points).max(1) < FLOOR - 0.3
        return clear_of_objects & on_floor

    def towards_objects(point: np.ndarray) -> float:
        x, y = positions(solids)[:, :2].mean(0) - point
        return math.atan2(y, x)

    starts = rng.uniform(-FLOOR, FLOOR, (200, 2))
    starts = starts[is_free(starts)]
    if not len(starts):
        return None
    time = np.linspace(0, 1, frames)
    speed = 0.5 + smooth_noise(rng, time, 0.25)
    drift = np.radians(smooth_noise(rng, time, 25))
    pitch = np.radians(smooth_noise(rng, time, 12))
    repairs = np.radians(sorted(range(-90, 91, 10), key=abs))  # the smallest first

    place = starts[0]
    yaw = towards_objects(place)
    cameras = []
    for frame in range(frames):
        if frame > 0:
            # A pull towards the objects, within the 25 degrees, keeps the walker from ending up facing the void.
            pull = 0.3 * math.remainder(towards_objects(place) - yaw, 2 * math.pi)
            turn = np.clip(drift[frame] + pull, np.radians(-25), np.radians(25))
            yaws = yaw + turn + repairs * math.copysign(1, -pull)
            steps = speed[frame] * np.stack([np.cos(yaws), np.sin(yaws)], 1)  # (repairs, 2)
            possible = np.flatnonzero(is_free(place + steps) & is_free(place + steps / 2))
            if not len(possible):
                return None
            place = place + steps[possible[0]]
            yaw = yaws[possible[0]]
        eye = np.append(place, 1.5)
        gaze = np.array([math.cos(yaw), math.sin(yaw), math.tan(pitch[frame])])
        cameras.append(look_at(eye, eye + gaze, 0))
    return np.stack(cameras)


def is_outside(cameras: np.ndarray, solids: list[Solid]) -> bool:
    """Whether every eye keeps clear of the cube round every object."""
    eyes = np.stack([eye_of(camera) for camera in cameras])
    sizes = np.array([solid.size for solid in solids])
    offsets = np.abs(eyes[:, None] - positions(solids)).max(2)  # (frames, n)
    return bool((offsets > sizes + 0.05).all())


# --- The paper's two kinds of question ---


def form_of(seed: int, number: int) -> Form:
    """The form that the data set's question with this number must have.

    Of every four questions, two ask one relation and two ask a distance, and each pair has both answers. So any run
    of them is balanced to within a question or two, and nothing about a clip predicts its answers.
    """
    rng = np.random.default_rng([seed, 1, number // 4])
    relation = str(rng.choice(list(RELATIONS)))
    right_half = rng.integers(2, size=2)  # for each kind, the half of the four whose first option is right
    asks_distance = number % 2
    half = number // 2 % 2
    first_is_right = bool(right_half[asks_distance] == half)
    return (None if asks_distance else relation), first_is_right


def ask(rng: np.random.Generator, solids: list[Solid], camera: np.ndarray, forms: list[Form]) -> list[Json] | None:
    """Distinct questions about these objects that have these forms, or None if the layout has too few."""
    if len(solids) < 3:
        return None
    world = positions(solids)
    floor = floor_axes(world, camera)  # (n, 2)
    distance = np.linalg.norm(world[:, None] - world, axis=2)  # (n, n)

    questions = []
    asked = set()
    for relation, first_is_right in forms:
        if relation:  # Where margin[a, b] is above 0, the answer is yes.
            axis, sign = RELATIONS[relation]
            margin = sign * (floor[:, None, axis] - floor[:, axis])
        else:  # Where margin[reference, a, b] is above 0, a is the closer one.
            margin = distance[:, None] - distance[:, :, None]
        if not first_is_right:
            margin = -margin

        unused = []
        for pick in np.argwhere(margin >= NEAR_TIE).tolist():
            all_differ = len(set(pick)) == len(pick)
            if all_differ and (relation, *pick) not in asked:
                unused.append(pick)
        if not unused:
            return None
        pick = unused[rng.integers(len(unused))]
        asked.add((relation, *pick))
        questions.append(worded([solids[index].name for index in pick], relation, first_is_right))
    return questions


def worded(names: list[str], relation: str | None, first_is_right: bool) -> Json:
    if relation:
        first, second = names
        return {
            "question": f"Is the {first} {relation} the {second}?",
            "answer": "yes" if first_is_right else "no",
            "kind": "relative_position",
        }
    reference, first, second = names
    return {
        "question": f"Which is closer to the {reference}, the {first} or the {second}?",
        "answer": f"the {first if first_is_right else second}",
        "kind": "distance_order",
    }


# --- One scene ---


def film(args: argparse.Namespace, solids: list[Solid], cameras: np.ndarray, folder: Path) -> list[Solid]:
    """Write one clip. Returns the objects that some frame shows."""
    shown = np.zeros(len(solids), bool)
    for frame, camera in enumerate(cameras):
        image, mask, depth = render(solids, camera, args.size)
        shown |= shown_in(mask, len(solids))
        pictures = {"frames": image, "masks": mask}
        if args.depth:  # A 0 stands for the sky, and for floor beyond what 16 bits hold.
            pictures["depth"] = np.where(depth < 65.535, np.round(depth * 1000), 0).astype(np.uint16)
        for kind, pixels in pictures.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / f"{frame:03}.png", compress_level=1)
    return list(itertools.compress(solids, shown))


def seen_in(clip: Path, cameras: np.ndarray) -> Seen:
    """What a written clip shows."""
    seen = Seen()
    for path, camera in zip(frame_files(clip / "masks"), cameras, strict=True):
        depth = clip / "depth" / path.name
        has_use = len(cameras) == 1 and depth.exists()
        seen.add(np.asarray(open_images([path])[0]), camera, np.asarray(open_images([depth])[0]) if has_use else None)
    return seen


def describe(solids: list[Solid], image_path: str) -> Json:
    return {
        "image_path": image_path,
        "object_names": [solid.name for solid in solids],
        "object_coords": positions(solids).tolist(),
    }


def clip_fields(solids: list[Solid], scene_id: str, trajectory: int) -> Json:
    """What every row about one clip holds."""
    image_path = f"scenes/{scene_id}/t{trajectory}/frames"
    return {"scene_id": scene_id, "trajectory": trajectory} | describe(solids, image_path)


def write_scene(folder: Path, solids: list[Solid], paths: list[np.ndarray], size: int) -> None:
    objects = [asdict(solid) for solid in solids]
    trajectories = [{"intrinsics": intrinsics(size).tolist(), "world_to_camera": path.tolist()} for path in paths]
    files.write_json(folder / "scene.json", {"objects": objects, "trajectories": trajectories})


def read_questions(folder: Path) -> list[Json]:
    return [row for _, row in json_files.read_rows(folder / "questions.jsonl")]


def read_scene(folder: Path) -> tuple[list[Solid], list[np.ndarray], list[Json]]:
    """Its objects, its camera paths, and the paper's questions about its first clip."""
    scene = json_files.read_json(folder / "scene.json")
    solids = [Solid(**thing) for thing in scene["objects"]]
    paths = [np.array(trajectory["world_to_camera"]) for trajectory in scene["trajectories"]]
    questions = [row for row in read_questions(folder) if row["trajectory"] == 0]
    return solids, paths, questions


def draw_clip(
    args: argparse.Namespace, rng: np.random.Generator, solids: list[Solid], number: int, folder: Path
) -> tuple[np.ndarray, list[Json]] | None:
    """Film the data set's clip `number`. Returns its cameras and questions, or None if the scene allows too few."""
    first = number * args.questions
    forms = [form_of(args.seed, first + index) for index in range(args.questions)]
    for _ in range(PATH_ATTEMPTS):
        if args.camera == "walk":
            cameras = walk(rng, solids, args.frames)
        else:
            cameras = fly(rng, solids, number % args.trajectories, args.frames, free=args.camera == "free6dof")
        if cameras is None or not is_outside(cameras, solids):
            continue

        # If all the objects together allow too few questions, that is known before any ray is cast.
        if ask(rng, solids, cameras[0], forms) is None:
            return None
        shown = film(args, solids, cameras, folder)
        questions = ask(rng, shown, cameras[0], forms)
        if questions:
            return cameras, questions
    return None


def draw_scene(args: argparse.Namespace, index: int, rng: np.random.Generator, scene_id: str, folder: Path) -> bool:
    """One attempt at scene number `index`. False means that it has to be drawn again."""
    fewest, most = args.objects
    solids = place_objects(rng, int(rng.integers(fewest, most + 1)), args.layout)
    if solids is None:
        return False

    paths = []
    rows = []
    for trajectory in range(args.trajectories):
        clip = draw_clip(args, rng, solids, index * args.trajectories + trajectory, folder / f"t{trajectory}")
        if clip is None:
            return False
        cameras, questions = clip
        paths.append(cameras)
        for number, question in enumerate(questions):
            row_id = f"{scene_id}_t{trajectory}_q{number}"
            rows.append({"id": row_id} | question | clip_fields(solids, scene_id, trajectory))

    write_scene(folder, solids, paths, args.size)
    files.write_rows(folder / "questions.jsonl", rows)
    if args.kinds:
        write_candidates(args, index, solids, paths, folder)
    return True


def make_scene(args: argparse.Namespace, index: int) -> Path:
    """Scene number `index` depends on the flags and its number alone, so any worker may draw it, in any order."""
    scene_id = f"s_{files.digest(args.seed, index)[:12]}"
    folder = args.out / "scenes" / scene_id
    if folder.exists():
        return folder
    rng = np.random.default_rng([args.seed, 0, index])
    with files.atomic(folder) as scratch:
        for _ in range(SCENE_ATTEMPTS):
            if draw_scene(args, index, rng, scene_id, scratch):
                return folder
        raise UserError(
            f"in {SCENE_ATTEMPTS} tries, no scene of --objects {args.objects[0]} {args.objects[1]} fits the "
            f"floor with --camera {args.camera} and allows --questions {args.questions}; change one of them"
        )


# --- The kinds of question that scans get, for --kinds ---


def write_candidates(
    args: argparse.Namespace, index: int, solids: list[Solid], paths: list[np.ndarray], folder: Path
) -> None:
    """The fair questions about each clip. A unit counts as a metre, and objects are counted by their shape."""
    things = []
    for solid in solids:
        box = Box(np.array(solid.world_position), np.full(3, 2 * solid.size), np.eye(3))
        things.append(Thing(solid.name, box.centre, box, category=solid.shape))
    room = Room(things)

    by_clip = []
    for trajectory, cameras in enumerate(paths):
        seen = seen_in(folder / f"t{trajectory}", cameras)
        by_clip.append(candidates(room, seen, args.kinds, args.questions, [args.seed, 3, index, trajectory]))
    files.write_json(folder / "candidates.json", {"candidates": by_clip})


def split_rows(args: argparse.Namespace, scenes: list[Path]) -> Iterator[Json]:
    """The rows of one split: the paper's questions, or a balanced pick of the kinds that were asked for."""
    if not args.kinds:
        yield from itertools.chain.from_iterable(map(read_questions, scenes))
        return

    def candidates_of(folder: Path) -> list[list[Json]]:
        return json_files.read_json(folder / "candidates.json")["candidates"]

    balance = Balance(itertools.chain.from_iterable(map(candidates_of, scenes)), args.seed)
    for folder in scenes:
        solids, _, _ = read_scene(folder)
        for trajectory, fair in enumerate(candidates_of(folder)):
            yield from balance.rows(clip_fields(solids, folder.name, trajectory), fair, args.questions)


# --- Counterfactuals: the same first trajectory, with colours or places swapped ---


def swap(rng: np.random.Generator, solids: list[Solid], cameras: np.ndarray, variant: str) -> list[Solid] | None:
    """Each object takes the colour, or the place, of another. Drawn again until that gives a valid scene."""
    for _ in range(SWAP_ATTEMPTS):
        donors = [solids[index] for index in rng.permutation(len(solids))]
        swapped = with_colors(solids, donors) if variant == "color_swap" else with_places(solids, donors, cameras)
        if swapped:
            return swapped
    return None


def with_colors(solids: list[Solid], donors: list[Solid]) -> list[Solid] | None:
    """None if an object would keep its colour, or two would share a name."""
    recolored = []
    for solid, donor in zip(solids, donors, strict=True):
        if donor.color == solid.color:
            return None
        recolored.append(replace(solid, color=donor.color, name=f"{donor.color} {solid.shape}"))
    names = {solid.name for solid in recolored}
    return recolored if len(names) == len(recolored) else None


def with_places(solids: list[Solid], donors: list[Solid], cameras: np.ndarray) -> list[Solid] | None:
    """None if an object would keep its place, or meet another object or the eye."""
    moved = []
    for solid, donor in zip(solids, donors, strict=True):
        if donor is solid:
            return None
        x, y, _ = donor.world_position
        moved.append(replace(solid, world_position=(x, y, solid.size)))
    gaps = clearance(moved, positions(moved)[:, :2]).T - reaches(moved)  # (n, n), edge to edge
    np.fill_diagonal(gaps, np.inf)
    return moved if (gaps > 0).all() and is_outside(cameras, moved) else None


def true_answer(question: str, solids: list[Solid], camera: np.ndarray) -> tuple[str, float]:
    """The answer and its margin. It is 'none' if the question names an object that is not among these."""
    where = {solid.name: np.array(solid.world_position) for solid in solids}
    match = answers.RELATION_QUESTION.fullmatch(question)
    if match:
        first, relation, second = match.groups()
        if not {first, second} <= where.keys():
            return "none", 0.0
        axis, sign = RELATIONS[relation]
        floor = floor_axes(np.stack([where[first], where[second]]), camera)  # (2, 2)
        margin = sign * (floor[0, axis] - floor[1, axis])
        return ("yes" if margin > 0 else "no"), abs(margin)

    match = answers.DISTANCE_QUESTION.fullmatch(question)
    assert match is not None
    reference, first, second = match.groups()
    if not {reference, first, second} <= where.keys():
        return "none", 0.0
    margin = math.dist(where[second], where[reference]) - math.dist(where[first], where[reference])
    return f"the {first if margin > 0 else second}", abs(margin)


def make_counterfactual(args: argparse.Namespace, folder: Path) -> list[Json]:
    """Four rows for each usable question about the scene's first clip, or none if the scene allows no swap."""
    solids, paths, questions = read_scene(folder)
    cameras = paths[0]
    rng = np.random.default_rng([args.seed, 2, int(folder.name.removeprefix("s_"), 16)])
    recolored = swap(rng, solids, cameras, "color_swap")
    moved = swap(rng, solids, cameras, "position_swap")
    if len(solids) < 4 or not recolored or not moved:
        return []

    # Film the two swapped scenes.
    variants = {"original": solids, "color_swap": recolored, "position_swap": moved}
    places = {"original": f"scenes/{folder.name}"}
    for variant in ("color_swap", "position_swap"):
        places[variant] = f"counterfactuals/{folder.name}_{variant}"
        if not (args.out / places[variant]).exists():
            with files.atomic(args.out / places[variant]) as scratch:
                film(args, variants[variant], cameras, scratch / "t0")
                write_scene(scratch, variants[variant], [cameras], args.size)

    # With places swapped, a question may be a near-tie or be about a hidden object.
    seen = seen_in(args.out / places["position_swap"] / "t0", cameras)
    shown = [moved[index] for index in seen.first_shown]
    fair = []
    for row in questions:
        _, margin = true_answer(row["question"], shown, cameras[0])
        if margin >= NEAR_TIE:
            fair.append(row)

    # Ask each fair question about each variant. With colours swapped, it is also asked about the same objects under
    # their new names.
    new_names = {old.name: new.name for old, new in zip(solids, recolored, strict=True)}
    old_name = re.compile("|".join(new_names))
    rows = []
    for variant, changed in variants.items():
        clip = describe(changed, f"{places[variant]}/t0/frames")
        for row in fair:
            wordings = {variant: row["question"]}
            if variant == "color_swap":
                wordings["color_swap_remapped"] = old_name.sub(lambda match: new_names[match[0]], row["question"])
            for name, text in wordings.items():
                answer, _ = true_answer(text, changed, cameras[0])
                ids = {"id": f"{row['id']}_{name}", "original_id": row["id"], "variant": name}
                rows.append(row | ids | {"question": text, "answer": answer} | clip)
    return rows


def write_counterfactuals(args: argparse.Namespace, scenes: list[Path], each: Callable) -> None:
    """Try scenes, the validation ones first, until enough have allowed both swaps. `each` is a form of `map`."""
    swapped: list[list[Json]] = []
    untried = scenes[::-1]
    while untried and len(swapped) < args.counterfactuals:
        batch = untried[: args.counterfactuals - len(swapped)]
        untried = untried[len(batch) :]
        results = each(partial(make_counterfactual, args), batch)
        for rows in tqdm(results, "swapping", len(batch), unit="scene", leave=False):
            if rows:
                swapped.append(rows)
    if swapped and not (args.out / "counterfactuals.jsonl").exists():
        files.write_rows(args.out / "counterfactuals.jsonl", itertools.chain(*swapped))
    if len(swapped) < args.counterfactuals:
        warn(f"only {len(swapped)} scenes have four objects and allow both swaps, of {args.counterfactuals} asked for")


# --- A look at the data ---


def contact_sheet(scenes: list[Path], rows: list[Json], path: Path) -> None:
    """The first clip of each scene, under up to five of the `rows` that ask about it."""
    # Both of these import Matplotlib, which is too slow for --help.
    from topofuse.reports import plots
    from topofuse.scans.sheets import top_view

    entries = []
    for folder in scenes:
        solids, paths, _ = read_scene(folder)
        lines = [folder.name]
        for row in rows:
            if row["scene_id"] == folder.name and row["trajectory"] == 0 and row["question"]:
                lines.append(f"{row['question']}  -> {row['answer']}")
        pictures = [top_view(solids, paths[0], FLOOR), *media.load_frames(folder / "t0/frames", 5)]
        entries.append(("\n".join(lines[:6]), pictures))
    plots.contact_sheet(entries, 6, path)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    unrecorded = ["workers"] if args.kinds else ["workers", "kinds"]  # The paper's data set has no use for --kinds.
    outputs.claim(args.out, "dataset.json", cli.record(args, unrecorded=unrecorded), {})

    # Render the scenes, and then some of them again with swaps.
    workers = max(1, min(args.workers, args.scenes))
    with ProcessPoolExecutor(workers, initializer=end_with_parent) as pool:
        each = pool.map if workers > 1 else map
        folders = each(partial(make_scene, args), range(args.scenes))
        scenes = list(tqdm(folders, "rendering", args.scenes, unit="scene"))
        write_counterfactuals(args, scenes, each)

    # The last scenes are held out, and each split gets at least one. Rounding keeps 100 * 0.29 from becoming 28.
    held_out = math.floor(round(args.scenes * args.val_share, 6))
    held_out = min(max(held_out, 1), args.scenes - 1)
    splits = {"train": scenes[:-held_out], "val": scenes[-held_out:]}
    on_sheet = {folder.name for folder in scenes[:SHEET_SCENES]}
    first_rows = [
        row for members in splits.values() for row in split_rows(args, members) if row["scene_id"] in on_sheet
    ]
    contact_sheet(scenes[:SHEET_SCENES], first_rows, args.out / "contact_sheet.png")

    for split, members in splits.items():
        path = args.out / f"{split}.jsonl"
        if not path.exists():  # One that exists is complete, and may have a user's rows too.
            files.write_rows(path, split_rows(args, members))
        count = sum(row["question"] is not None for row in split_rows(args, members))
        print(f"{path}: {count} questions about {len(members)} scenes")
    print(f"Contact sheet: {args.out / 'contact_sheet.png'}")


if __name__ == "__main__":
    cli.run(main)
