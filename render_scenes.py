"""Render synthetic 3D scenes with questions about them: Appendix A of the topology paper.

Cubes, spheres and cylinders stand on a floor, and a camera flies past them with six degrees of freedom. Rays give
exact occlusion and masks. Writes DATA/scenes/<id>/ (scene.json, and frames and masks per trajectory), and the
questions in DATA/train.jsonl and DATA/val.jsonl, which share no scene.

    python render_scenes.py --out data/synspat --scenes 1000
    python render_scenes.py --out data/small --scenes 16 --frames 2 --trajectories 1
"""

import argparse
import itertools
import math
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from topofuse import cli, folders
from topofuse.errors import UserError
from topofuse.synspat import floor_axes

# --- Settings ---

COLORS = {
    "red": (220, 50, 50), "green": (60, 180, 75), "blue": (60, 90, 220), "yellow": (230, 210, 50),
    "cyan": (70, 200, 220), "magenta": (200, 80, 200), "orange": (240, 140, 40), "purple": (130, 70, 180),
}  # fmt: skip
SHAPES = ("cube", "sphere", "cylinder")
SIZES = (0.4, 0.6, 0.8)  # radius or half-edge
FLOOR = 4.0  # objects stay within [-FLOOR, FLOOR] in x and y
GAP = 0.2  # least distance between two objects, edge to edge
FIELD_OF_VIEW = math.radians(60)
BACKGROUND, SHADOW = 155, 118
LIGHT = np.array([0.35, 0.55, 1.0]) / math.hypot(0.35, 0.55, 1.0)  # towards the sun
NEAR_TIE = 0.3  # no question turns on a smaller difference than this
VISIBLE = 2e-4  # share of a frame that an object must fill to count as shown
# Phrase -> (axis in the first camera's floor frame, the sign of a - b that makes the answer yes)
RELATIONS = {"to the left of": (0, -1), "to the right of": (0, 1), "in front of": (1, -1), "behind": (1, 1)}
ATTEMPTS = 100


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="folder to write")
    add("--scenes", type=cli.number(int, 2), default=1000, help="the last tenth, and at least one, is validation")
    add("--frames", type=cli.number(int, 1, 1000), default=16, help="frames per trajectory")
    add("--size", type=cli.number(int, 16, 4096), default=448, help="side of a frame in pixels")
    add("--trajectories", type=cli.number(int, 1, 64), default=4, help="camera paths per scene")
    add("--objects", type=cli.number(int, 3, 24), nargs=2, default=[3, 8], metavar=("MIN", "MAX"), help="per scene")
    add("--questions", type=cli.number(int, 1, 1000), default=5, help="per clip: one trajectory of one scene")
    add("--seed", type=cli.number(int, 0), default=0, help="the same seed gives the same files")
    add(
        "--workers", type=cli.number(int, 0), default=os.cpu_count(), help="processes; the output does not depend on it"
    )
    args = parser.parse_args(argv)
    if args.objects[0] > args.objects[1]:
        parser.error("--objects takes MIN and then MAX")
    return args


# --- Objects ---


@dataclass(frozen=True)
class Solid:
    name: str
    shape: str
    color: str
    size: float
    world_position: tuple[float, float, float]  # of the centre; z is up


def reach(shape: str, size: float) -> float:
    """The radius of the footprint. A cube's is at its corners."""
    return size * math.sqrt(2) if shape == "cube" else size


def place_objects(rng: np.random.Generator, count: int) -> list[Solid] | None:
    """Distinct colour-shape pairs at uniformly random places, or None if the floor fills up first."""
    identities = list(itertools.product(COLORS, SHAPES))
    solids: list[Solid] = []
    for index in rng.permutation(len(identities))[:count]:
        (color, shape), size = identities[index], float(rng.choice(SIZES))
        spots = rng.uniform(size - FLOOR, FLOOR - size, (200, 2)).round(3)
        for other in solids:
            least = reach(shape, size) + reach(other.shape, other.size) + GAP
            spots = spots[np.linalg.norm(spots - other.world_position[:2], axis=1) > least]
        if not len(spots):
            return None
        solids.append(Solid(f"{color} {shape}", shape, color, size, (float(spots[0, 0]), float(spots[0, 1]), size)))
    return solids


def positions(solids: list[Solid]) -> np.ndarray:
    return np.array([solid.world_position for solid in solids])  # (n, 3)


# --- Cameras ---


def intrinsics(size: int) -> np.ndarray:
    """Pixel (row, column) covers [column, column + 1] x [row, row + 1]."""
    focal = size / 2 / math.tan(FIELD_OF_VIEW / 2)
    return np.array([[focal, 0, size / 2], [0, focal, size / 2], [0, 0, 1]])


def look_at(eye: np.ndarray, target: np.ndarray, roll: float) -> np.ndarray:
    """The 4x4 world-to-camera matrix. The camera has x right, y down and z forward."""
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.array([forward[1], -forward[0], 0]) / np.linalg.norm(forward[:2])
    down = np.cross(forward, right)
    cos, sin = math.cos(roll), math.sin(roll)
    matrix = np.eye(4)
    matrix[:3, :3] = cos * right + sin * down, cos * down - sin * right, forward
    matrix[:3, 3] = -matrix[:3, :3] @ eye
    return matrix


def smooth_noise(rng: np.random.Generator, time: np.ndarray, peak: float) -> np.ndarray:
    """Three sines of 1, 2 and 3 cycles, weighted 1/k. The peak is that of the whole curve, not of the frames on it."""
    k, phase = np.arange(1, 4), rng.uniform(0, 2 * np.pi, 3)
    wave = (np.sin(2 * np.pi * k * np.append(time, np.linspace(0, 1, 256))[:, None] + phase) / k).sum(1)
    return peak * wave[: len(time)] / np.abs(wave).max()


def free6dof(rng: np.random.Generator, trajectory: int, frames: int) -> np.ndarray:
    """An arc of 220 degrees on which the eye, the look-at point and the roll all drift. Returns (frames, 4, 4)."""
    time, k = np.linspace(0, 1, frames), trajectory % 4
    noise = partial(smooth_noise, rng, time)
    angle = np.radians(90 * k + (-1) ** k * 220 * time)
    radius, altitude = 7.5 + k + noise(1.0), 2.8 + k + noise(0.8)
    eye = np.stack([radius * np.cos(angle), radius * np.sin(angle), altitude], 1)
    eye += np.stack([noise(1.2) for _ in "xyz"], 1)
    target = np.stack([noise(1.5), noise(1.5), 0.5 + noise(0.4)], 1)
    return np.stack([look_at(*pose) for pose in zip(eye, target, np.radians(noise(20)), strict=True)])


def eye_of(camera: np.ndarray) -> np.ndarray:
    return -camera[:3, :3].T @ camera[:3, 3]


def project(points: np.ndarray, camera: np.ndarray, size: int) -> np.ndarray:
    """World points (n, 3) as (n, 3): pixel x, pixel y and depth."""
    seen = (points @ camera[:3, :3].T + camera[:3, 3]) @ intrinsics(size).T
    return np.column_stack([seen[:, :2] / seen[:, 2:], seen[:, 2]])


def is_good_path(cameras: np.ndarray, solids: list[Solid], size: int) -> bool:
    """Every frame has an object's centre in view, and the eye is inside no object."""
    centres, sizes = positions(solids), np.array([solid.size for solid in solids])
    for camera in cameras:
        x, y, depth = project(centres, camera, size).T
        in_view = (depth > 0) & (x > 0) & (x < size) & (y > 0) & (y < size)
        if not in_view.any() or (np.abs(centres - eye_of(camera)).max(1) < sizes + GAP).any():
            return False
    return True


# --- Ray casting ---


def intersect(solid: Solid, origin: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """The t at which origin + t * direction enters the solid, or inf. Both are (3, ...) and broadcast.

    Every shape is an intersection of slabs and one round part, so a ray is inside it between the latest entry and
    the earliest exit.
    """
    origin = origin - np.array(solid.world_position, np.float32)[:, None, None]
    round_axes = {"cube": 0, "cylinder": 2, "sphere": 3}[solid.shape]
    enter, leave = np.float32(0), np.float32(np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):  # a miss comes out as inf or NaN
        if round_axes:
            o, d = origin[:round_axes], direction[:round_axes]
            a, b, c = (d * d).sum(0), (o * d).sum(0), (o * o).sum(0) - solid.size**2
            root = np.sqrt(b * b - a * c)
            enter, leave = np.maximum(enter, (-b - root) / a), (-b + root) / a
        for o, d in zip(origin[round_axes:], direction[round_axes:], strict=True):
            near, far = (-solid.size - o) / d, (solid.size - o) / d
            enter, leave = np.maximum(enter, np.minimum(near, far)), np.minimum(leave, np.maximum(near, far))
    return np.where(enter < leave, enter, np.inf)


def shade(solid: Solid, points: np.ndarray) -> np.ndarray:
    """The colours (m, 3) of surface points (m, 3). Light wraps round, so that faces turned from it still differ."""
    normal = (points - solid.world_position) / solid.size
    if solid.shape == "cube":
        normal = np.sign(normal) * (np.abs(normal).argmax(1)[:, None] == np.arange(3))
    elif solid.shape == "cylinder":
        normal = np.where(normal[:, 2:] > np.hypot(normal[:, :1], normal[:, 1:2]), (0, 0, 1), normal * (1, 1, 0))
    return ((0.72 + 0.33 * normal @ LIGHT)[:, None] * COLORS[solid.color]).clip(0, 255).astype(np.uint8)


def window(corners: np.ndarray, camera: np.ndarray, size: int) -> tuple[slice, slice]:
    """The rows and columns in which the hull of these points can appear."""
    x, y, depth = project(corners, camera, size).T
    if depth.min() <= 0:
        return (slice(0, size if depth.max() > 0 else 0),) * 2
    rows, columns = (slice(*np.clip([np.floor(v.min()), np.ceil(v.max())], 0, size).astype(int)) for v in (y, x))
    return rows, columns


def render(solids: list[Solid], camera: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """One frame (size, size, 3) and its mask (size, size). Rays are cast only where an object or shadow can fall."""
    eye = eye_of(camera).astype(np.float32)[:, None, None]
    to_world = (camera[:3, :3].T @ np.linalg.inv(intrinsics(size))).astype(np.float32)[..., None, None]
    centres = np.arange(size, dtype=np.float32) + 0.5

    def rays(rows: slice, columns: slice) -> np.ndarray:  # (3, h, w), of camera depth 1, so that t is depth
        return to_world[:, 0] * centres[columns] + (to_world[:, 1] * centres[rows, None] + to_world[:, 2])

    image, mask = np.full((size, size, 3), BACKGROUND, np.uint8), np.zeros((size, size), np.uint8)
    depth = np.full((size, size), np.inf, np.float32)
    boxes = [solid.world_position + solid.size * np.array([*itertools.product((-1, 1), repeat=3)]) for solid in solids]
    for solid, box in zip(solids, boxes, strict=True):
        area = window(box - box[:, 2:] * LIGHT / LIGHT[2], camera, size)
        direction = rays(*area)
        floor = eye - direction * eye[2] / np.minimum(direction[2], -1e-6)
        dark = np.isfinite(intersect(solid, floor, LIGHT.astype(np.float32)[:, None, None])) & (direction[2] < -1e-6)
        image[area][dark] = SHADOW
    for index, (solid, box) in enumerate(zip(solids, boxes, strict=True)):
        area = window(box, camera, size)
        direction = rays(*area)
        t = intersect(solid, eye, direction)
        nearest = t < depth[area]
        depth[area][nearest], mask[area][nearest] = t[nearest], index + 1
        image[area][nearest] = shade(solid, (eye[:, 0] + direction[:, nearest] * t[nearest]).T)
    return image, mask


# --- Questions ---


def planned(seed: int, slot: int) -> tuple[str | None, bool]:
    """What the data set's question number `slot` must be: (its relation, or None for a distance; first option right?).

    Of every four slots, two ask one relation and two ask a distance, and each pair has both answers. So any run of
    slots is balanced to within a question or two, and nothing about a clip predicts its answers.
    """
    rng = np.random.default_rng([seed, 1, slot // 4])
    relation, first_is_right = str(rng.choice(list(RELATIONS))), rng.integers(2, size=2)
    return None if slot % 2 else relation, bool(first_is_right[slot % 2] == slot // 2 % 2)


def ask(
    rng: np.random.Generator, solids: list[Solid], camera: np.ndarray, plan: list[tuple[str | None, bool]]
) -> list[dict[str, str]] | None:
    """Distinct questions about these objects that follow the plan, or None if the layout has too few."""
    if len(solids) < 3:
        return None
    world, names = positions(solids), [solid.name for solid in solids]
    floor, distance = floor_axes(world, camera), np.linalg.norm(world[:, None] - world, axis=2)
    questions, asked = [], set()
    for relation, first_is_right in plan:
        if relation:  # margin[a, b] > 0: yes
            axis, sign = RELATIONS[relation]
            margin = sign * (floor[:, None, axis] - floor[:, axis])
        else:  # margin[reference, a, b] > 0: a is closer
            margin = distance[:, None] - distance[:, :, None]
        fitting = np.argwhere((margin if first_is_right else -margin) >= NEAR_TIE).tolist()
        unused = [pick for pick in fitting if len(set(pick)) == len(pick) and (relation, *pick) not in asked]
        if not unused:
            return None
        pick = unused[rng.integers(len(unused))]
        asked.add((relation, *pick))
        a, b = names[pick[-2]], names[pick[-1]]
        if relation:
            text, answer = f"Is the {a} {relation} the {b}?", "yes" if first_is_right else "no"
        else:
            text = f"Which is closer to the {names[pick[0]]}, the {a} or the {b}?"
            answer = f"the {a if first_is_right else b}"
        questions.append(
            {"question": text, "answer": answer, "kind": "relative_position" if relation else "distance_order"}
        )
    return questions


# --- One scene ---


def draw_scene(args: argparse.Namespace, index: int, rng: np.random.Generator, scene_id: str, folder: Path) -> bool:
    """One attempt at scene number `index`. False means that it has to be drawn again."""
    solids = place_objects(rng, int(rng.integers(args.objects[0], args.objects[1] + 1)))
    if solids is None:
        return False
    trajectories, rows = [], []
    for k in range(args.trajectories):
        paths = (free6dof(rng, k, args.frames) for _ in range(ATTEMPTS))
        cameras = next((path for path in paths if is_good_path(path, solids, args.size)), None)
        first_slot = (index * args.trajectories + k) * args.questions
        plan = [planned(args.seed, first_slot + j) for j in range(args.questions)]
        if cameras is None or ask(rng, solids, cameras[0], plan) is None:  # found out before any ray is cast
            return False

        shown = np.zeros(len(solids), bool)
        for frame, camera in enumerate(cameras):
            image, mask = render(solids, camera, args.size)
            shown |= np.bincount(mask[mask > 0], minlength=len(solids) + 1)[1:] > VISIBLE * mask.size
            for kind, pixels in (("frames", image), ("masks", mask)):
                (folder / f"t{k}" / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / f"t{k}" / kind / f"{frame:03}.png", compress_level=1)

        questions = ask(rng, list(itertools.compress(solids, shown)), cameras[0], plan)
        if questions is None:
            return False
        clip = {"scene_id": scene_id, "trajectory": k, "image_path": f"scenes/{scene_id}/t{k}/frames"}
        layout = {"object_names": [solid.name for solid in solids], "object_coords": positions(solids).tolist()}
        rows += [{"id": f"{scene_id}_t{k}_q{j}"} | clip | question | layout for j, question in enumerate(questions)]
        trajectories.append({"intrinsics": intrinsics(args.size).tolist(), "world_to_camera": cameras.tolist()})
    folders.write_json(folder / "scene.json", {"objects": [*map(asdict, solids)], "trajectories": trajectories})
    folders.write_rows(folder / "questions.jsonl", rows)
    return True


def make_scene(args: argparse.Namespace, index: int) -> Path:
    """Scene number `index` depends on the flags and its number alone, so any worker may draw it, in any order."""
    scene_id = f"s_{folders.digest(args.seed, index)[:12]}"
    folder = args.out / "scenes" / scene_id
    if not folder.exists():
        rng = np.random.default_rng([args.seed, 0, index])
        with folders.atomic(folder) as scratch:
            if not any(draw_scene(args, index, rng, scene_id, scratch) for _ in range(ATTEMPTS)):
                raise UserError(
                    f"after {ATTEMPTS} attempts, no scene of --objects {args.objects[0]} {args.objects[1]} fits the "
                    f"floor and allows --questions {args.questions} distinct questions; change one of the two"
                )
    return folder


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    folders.claim("dataset.json", args, {}, unrecorded=["workers"])
    with ProcessPoolExecutor(max(1, min(args.workers, args.scenes))) as pool:
        finished = (pool.map if args.workers > 1 else map)(partial(make_scene, args), range(args.scenes))
        scenes = list(tqdm(finished, "rendering", args.scenes, unit="scene"))

    held_out = max(1, args.scenes // 10)
    for split, members in (("train", scenes[:-held_out]), ("val", scenes[-held_out:])):
        rows = (row for scene in members for _, row in folders.read_rows(scene / "questions.jsonl"))
        folders.write_rows(args.out / f"{split}.jsonl", rows)
        count = len(members) * args.trajectories * args.questions
        print(f"{args.out / split}.jsonl: {count} questions about {len(members)} scenes")


if __name__ == "__main__":
    cli.run(main)
