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
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from topofuse import cli, media
from topofuse.common import files, json_files, limits
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.workers import end_with_parent
from topofuse.data import answers
from topofuse.data.answers import RELATIONS
from topofuse.data.cameras import eye_of, floor_axes, project
from topofuse.data.raycast import Solid, intrinsics, render
from topofuse.data.scenes import COLORS, shown_in
from topofuse.media.images import frame_files, open_images
from topofuse.runs import outputs

# --- Settings ---

SHAPES = ("cube", "sphere", "cylinder")
SIZES = (0.4, 0.6, 0.8)  # radius or half-edge
FLOOR = 4.0  # objects stay within [-FLOOR, FLOOR] in x and y
GAP = 0.2  # least distance between two objects, edge to edge
NEAR_TIE = 0.3  # no question turns on a smaller difference than this
ANCHORS = {
    "circle8": [(2.4 * math.cos(k * math.pi / 4), 2.4 * math.sin(k * math.pi / 4)) for k in range(8)],
    "grid3x3": [(1.6 * x, 1.6 * y) for x in (-1, 0, 1) for y in (-1, 0, 1)],
}
SCENE_ATTEMPTS, PATH_ATTEMPTS = 100, 40


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="folder to write")
    add(
        "--scenes",
        type=cli.number(int, 2, limits.SCENES),
        default=1000,
        help="the last tenth, and at least one, is validation",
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
    add(
        "--counterfactuals",
        type=cli.number(int, 0),
        default=0,
        help="scenes to render again, colours or places swapped",
    )
    add("--questions", type=cli.number(int, 1, 1000), default=5, help="per clip: one trajectory of one scene")
    add("--seed", type=cli.number(int, 0), default=0, help="the same seed gives the same files")
    add(
        "--workers", type=cli.number(int, 0), default=os.cpu_count(), help="processes; the output does not depend on it"
    )
    args = parser.parse_args(argv)
    room = len(ANCHORS.get(args.layout, []))
    args.objects = args.objects or ([room, room] if room else [3, 8])
    if room and args.objects[1] > room:
        parser.error(f"--layout {args.layout} has room for {room} objects")
    if args.objects[0] > args.objects[1]:
        parser.error("--objects takes MIN and then MAX")
    return args


# --- Objects ---


def reach(shape: str, size: float) -> float:
    """The radius of the footprint. A cube's is at its corners."""
    return size * math.sqrt(2) if shape == "cube" else size


def place_objects(rng: np.random.Generator, count: int, layout: str) -> list[Solid] | None:
    """Distinct colour-shape pairs, on anchors or at uniformly random places. None if the floor fills up first."""
    identities, anchors = list(itertools.product(COLORS, SHAPES)), ANCHORS.get(layout)
    room = (math.dist(*anchors[:2]) - GAP) / 2 if anchors else math.inf
    solids: list[Solid] = []
    for index in rng.permutation(len(identities))[:count]:
        color, shape = identities[index]
        size = float(rng.choice([size for size in SIZES if reach(shape, size) < room]))
        spots = (rng.permutation(anchors) if anchors else rng.uniform(size - FLOOR, FLOOR - size, (200, 2))).round(3)
        for other in solids:
            least = reach(shape, size) + reach(other.shape, other.size) + GAP
            spots = spots[np.linalg.norm(spots - other.world_position[:2], axis=1) > least]
        if not len(spots):
            return None
        solids.append(Solid(f"{color} {shape}", shape, color, size, (float(spots[0, 0]), float(spots[0, 1]), size)))
    return solids


def clearance(solids: list[Solid], points: np.ndarray) -> np.ndarray:
    """The distance on the floor from each point (m, 2) to the edge of each object: (m, n)."""
    return np.linalg.norm(points[:, None] - positions(solids)[:, :2], axis=2) - [reach(s.shape, s.size) for s in solids]


def positions(solids: list[Solid]) -> np.ndarray:
    return np.array([solid.world_position for solid in solids])  # (n, 3)


# --- Cameras ---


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


def aim(eye: np.ndarray, target: np.ndarray, roll: float, solids: list[Solid]) -> np.ndarray:
    """Look at the target. If that shows no object's centre, repair it by sliding towards the nearest object."""
    centres = positions(solids)
    nearest = centres[np.linalg.norm(centres - target, axis=1).argmin()]
    for share in (0, 0.25, 0.5, 0.75, 1):
        camera = look_at(eye, target + share * (nearest - target), roll)
        x, y, depth = project(centres, intrinsics(2), camera).T
        if ((depth > 0) & (np.abs(x - 1) < 1) & (np.abs(y - 1) < 1)).any():
            break
    return camera


def fly(rng: np.random.Generator, solids: list[Solid], trajectory: int, frames: int, free: bool) -> np.ndarray:
    """Orbit: a level arc of 180 degrees. Free6DoF: one of 220, on which eye, look-at point and roll all drift."""
    time, k = np.linspace(0, 1, frames), trajectory % 4

    def noise(peak: float) -> np.ndarray:
        return smooth_noise(rng, time, peak * free)

    angle = np.radians(90 * k + (-1) ** k * (220 if free else 180) * time)
    radius, altitude = (7.5 + k, 2.8 + k) if free else (rng.choice([8.0, 9.0]), rng.choice([3.5, 4.5]))
    radius, altitude = radius + noise(1.0), altitude + noise(0.8)
    eye = np.stack([radius * np.cos(angle), radius * np.sin(angle), altitude], 1)
    eye += np.stack([noise(1.2) for _ in "xyz"], 1)
    target = np.stack([noise(1.5), noise(1.5), 0.5 + noise(0.4)], 1)
    return np.stack([aim(e, t, roll, solids) for e, t, roll in zip(eye, target, np.radians(noise(20)), strict=True)])


def walk(rng: np.random.Generator, solids: list[Solid], frames: int) -> np.ndarray | None:
    """A person among the objects, at eye height 1.5. A step that would come within 0.6 of an object or 0.3 of the
    floor's edge is repaired by the smallest turn that frees it. None if no turn of up to 90 degrees does."""

    def free(points: np.ndarray) -> np.ndarray:
        return (clearance(solids, points).min(1) > 0.6) & (np.abs(points).max(1) < FLOOR - 0.3)

    def bearing(point: np.ndarray) -> float:
        return math.atan2(*(positions(solids)[:, :2].mean(0) - point)[::-1])

    starts = rng.uniform(-FLOOR, FLOOR, (200, 2))
    if not free(starts).any():
        return None
    noise = partial(smooth_noise, rng, np.linspace(0, 1, frames))
    speed, drift, pitch = 0.5 + noise(0.25), np.radians(noise(25)), np.radians(noise(12))
    place, cameras = starts[free(starts)][0], []
    yaw = bearing(place)
    turns = np.radians(sorted(range(-90, 91, 10), key=abs))
    for frame in range(frames):
        if frame:
            # A pull towards the objects, within the 25 degrees, keeps the walker from ending up facing the void.
            pull = 0.3 * math.remainder(bearing(place) - yaw, 2 * math.pi)
            yaws = yaw + np.clip(drift[frame] + pull, *np.radians([-25, 25])) + turns * math.copysign(1, -pull)
            steps = speed[frame] * np.stack([np.cos(yaws), np.sin(yaws)], 1)
            possible = np.flatnonzero(free(place + steps) & free(place + steps / 2))
            if not len(possible):
                return None
            place, yaw = place + steps[possible[0]], yaws[possible[0]]
        eye = np.append(place, 1.5)
        cameras.append(look_at(eye, eye + np.array([math.cos(yaw), math.sin(yaw), math.tan(pitch[frame])]), 0))
    return np.stack(cameras)


def is_outside(cameras: np.ndarray, solids: list[Solid]) -> bool:
    eyes, sizes = np.stack([eye_of(camera) for camera in cameras]), np.array([solid.size for solid in solids])
    return bool((np.abs(eyes[:, None] - positions(solids)).max(2) > sizes + 0.05).all())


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


def film(args: argparse.Namespace, solids: list[Solid], cameras: np.ndarray, folder: Path) -> list[Solid]:
    """Write one clip. Returns the objects that some frame shows."""
    shown = np.zeros(len(solids), bool)
    for frame, camera in enumerate(cameras):
        image, mask, depth = render(solids, camera, args.size)
        shown |= shown_in(mask, len(solids))
        pictures = {"frames": image, "masks": mask}
        if args.depth:  # 0 stands for the sky, and for floor beyond what 16 bits hold
            pictures["depth"] = np.where(depth < 65.535, np.round(depth * 1000), 0).astype(np.uint16)
        for kind, pixels in pictures.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / f"{frame:03}.png", compress_level=1)
    return list(itertools.compress(solids, shown))


def describe(solids: list[Solid], image_path: str) -> Json:
    return {
        "image_path": image_path,
        "object_names": [s.name for s in solids],
        "object_coords": positions(solids).tolist(),
    }


def write_scene(folder: Path, solids: list[Solid], paths: list[np.ndarray], size: int) -> None:
    trajectories = [{"intrinsics": intrinsics(size).tolist(), "world_to_camera": path.tolist()} for path in paths]
    files.write_json(folder / "scene.json", {"objects": [*map(asdict, solids)], "trajectories": trajectories})


def read_scene(folder: Path) -> tuple[list[Solid], list[np.ndarray], list[Json]]:
    """Its objects, its camera paths, and the questions about its first clip."""
    scene, rows = json_files.read_json(folder / "scene.json"), json_files.read_rows(folder / "questions.jsonl")
    paths = [np.array(trajectory["world_to_camera"]) for trajectory in scene["trajectories"]]
    return [Solid(**thing) for thing in scene["objects"]], paths, [row for _, row in rows if row["trajectory"] == 0]


def draw_scene(args: argparse.Namespace, index: int, rng: np.random.Generator, scene_id: str, folder: Path) -> bool:
    """One attempt at scene number `index`. False means that it has to be drawn again."""
    solids = place_objects(rng, int(rng.integers(args.objects[0], args.objects[1] + 1)), args.layout)
    if solids is None:
        return False
    paths, rows = [], []
    for k in range(args.trajectories):
        first_slot = (index * args.trajectories + k) * args.questions
        plan = [planned(args.seed, first_slot + j) for j in range(args.questions)]
        for _ in range(PATH_ATTEMPTS):
            free = args.camera == "free6dof"
            cameras = (
                walk(rng, solids, args.frames) if args.camera == "walk" else fly(rng, solids, k, args.frames, free)
            )
            if cameras is None or not is_outside(cameras, solids):
                continue
            if ask(rng, solids, cameras[0], plan) is None:  # found out before any ray is cast
                return False
            if questions := ask(rng, film(args, solids, cameras, folder / f"t{k}"), cameras[0], plan):
                break
        else:
            return False
        clip = {"scene_id": scene_id, "trajectory": k} | describe(solids, f"scenes/{scene_id}/t{k}/frames")
        rows += [{"id": f"{scene_id}_t{k}_q{j}"} | question | clip for j, question in enumerate(questions)]
        paths.append(cameras)
    write_scene(folder, solids, paths, args.size)
    files.write_rows(folder / "questions.jsonl", rows)
    return True


def make_scene(args: argparse.Namespace, index: int) -> Path:
    """Scene number `index` depends on the flags and its number alone, so any worker may draw it, in any order."""
    scene_id = f"s_{files.digest(args.seed, index)[:12]}"
    folder = args.out / "scenes" / scene_id
    if not folder.exists():
        rng = np.random.default_rng([args.seed, 0, index])
        with files.atomic(folder) as scratch:
            if not any(draw_scene(args, index, rng, scene_id, scratch) for _ in range(SCENE_ATTEMPTS)):
                raise UserError(
                    f"in {SCENE_ATTEMPTS} tries, no scene of --objects {args.objects[0]} {args.objects[1]} fits the "
                    f"floor with --camera {args.camera} and allows --questions {args.questions}; change one of them"
                )
    return folder


# --- Counterfactuals: the same first trajectory, with colours or places swapped ---


def swap(rng: np.random.Generator, solids: list[Solid], cameras: np.ndarray, variant: str) -> list[Solid] | None:
    """No object keeps its colour, or its place. Redrawn while names repeat or objects meet each other or the eye."""
    for _ in range(1000):
        pairs = [(solid, solids[i]) for solid, i in zip(solids, rng.permutation(len(solids)), strict=True)]
        if variant == "color_swap":
            new = [replace(own, color=other.color, name=f"{other.color} {own.shape}") for own, other in pairs]
            if all(own.color != other.color for own, other in pairs) and len({s.name for s in new}) == len(new):
                return new
        elif all(own is not other for own, other in pairs):
            new = [
                replace(own, world_position=(other.world_position[0], other.world_position[1], own.size))
                for own, other in pairs
            ]
            gaps = clearance(new, positions(new)[:, :2]).T - [reach(solid.shape, solid.size) for solid in new]
            if (gaps[~np.eye(len(new), dtype=bool)] > 0).all() and is_outside(cameras, new):
                return new
    return None


def true_answer(question: str, solids: list[Solid], camera: np.ndarray) -> tuple[str, float]:
    """The answer and its margin. 'none' if the question names an object that is not among these."""
    match = answers.RELATION_QUESTION.fullmatch(question) or answers.DISTANCE_QUESTION.fullmatch(question)
    assert match is not None
    where = {solid.name: np.array(solid.world_position) for solid in solids}
    if any(part not in where and part not in RELATIONS for part in match.groups()):
        return "none", 0.0
    if match[2] not in RELATIONS:
        margin = math.dist(where[match[3]], where[match[1]]) - math.dist(where[match[2]], where[match[1]])
        return f"the {match[2 if margin > 0 else 3]}", abs(margin)
    (axis, sign), (a, b) = RELATIONS[match[2]], floor_axes(np.stack([where[match[1]], where[match[3]]]), camera)
    return "yes" if sign * (a - b)[axis] > 0 else "no", abs((a - b)[axis])


def make_counterfactual(args: argparse.Namespace, folder: Path) -> list[Json]:
    """Four rows for each usable question about the scene's first clip, or none if the scene allows no swap."""
    solids, (cameras, *_), questions = read_scene(folder)
    rng = np.random.default_rng([args.seed, 2, int(folder.name[2:], 16)])
    recoloured, moved = (swap(rng, solids, cameras, variant) for variant in ("color_swap", "position_swap"))
    if len(solids) < 4 or not recoloured or not moved:
        return []
    rows = []
    for variant, changed in (("original", solids), ("color_swap", recoloured), ("position_swap", moved)):
        place = f"scenes/{folder.name}" if changed is solids else f"counterfactuals/{folder.name}_{variant}"
        if not (args.out / place).exists():
            with files.atomic(args.out / place) as scratch:
                film(args, changed, cameras, scratch / "t0")
                write_scene(scratch, changed, [cameras], args.size)
        renamed = {old.name: new.name for old, new in zip(solids, changed, strict=True)}
        for row in questions:
            wordings = {variant: row["question"]}
            if changed is recoloured:  # the same objects under their new names
                wordings["color_swap_remapped"] = "".join(
                    renamed.get(s, s) for s in re.split(f"({'|'.join(renamed)})", row["question"])
                )
            for name, text in wordings.items():
                ids = {"id": f"{row['id']}_{name}", "original_id": row["id"], "variant": name}
                asked = {"question": text, "answer": true_answer(text, changed, cameras[0])[0]}
                rows.append(row | ids | asked | describe(changed, f"{place}/t0/frames"))

    # After the position swap, which came last, a question may be a near-tie or be about a hidden object.
    masks = (np.asarray(open_images([path])[0]) for path in frame_files(args.out / place / "t0/masks"))
    shown = list(itertools.compress(moved, np.any([shown_in(mask, len(moved)) for mask in masks], 0)))
    fair = {row["id"] for row in questions if true_answer(row["question"], shown, cameras[0])[1] >= NEAR_TIE}
    return [row for row in rows if row["original_id"] in fair]


# --- A look at the data ---


def top_view(solids: list[Solid], cameras: np.ndarray, size: int = 448) -> Image.Image:
    """The floor from above, x to the right and y up, with the camera's path. The big dot is its first frame."""
    eyes = np.stack([eye_of(camera)[:2] for camera in cameras])
    scale = np.array([1, -1]) * size / 2.1 / max(FLOOR, np.abs(eyes).max())
    image = Image.new("RGB", (size, size), "white")
    draw = ImageDraw.Draw(image)

    def square(centre: np.ndarray, half: float) -> list[float]:
        return [*(size / 2 + centre * scale - half * scale[0]), *(size / 2 + centre * scale + half * scale[0])]

    draw.rectangle(square(np.zeros(2), FLOOR), "gainsboro")
    for solid in solids:
        outline = "black" if solid.shape == "cylinder" else None
        shape = draw.rectangle if solid.shape == "cube" else draw.ellipse
        shape(square(np.array(solid.world_position[:2]), solid.size), COLORS[solid.color], outline, 2)
    for frame, (eye, camera) in enumerate(zip(eyes, cameras, strict=True)):
        draw.ellipse(square(eye, (3 if frame else 8) / scale[0]), "black")
        draw.line([*(size / 2 + eye * scale), *(size / 2 + eye * scale + camera[2, :2] * (20, -20))], "black", 2)
    return image


def contact_sheet(scenes: list[Path], path: Path) -> None:
    from topofuse.reports import plots  # matplotlib is too slow to import for --help

    entries = []
    for folder in scenes[:6]:
        solids, (cameras, *_), rows = read_scene(folder)
        caption = "\n".join([folder.name, *(f"{row['question']}  -> {row['answer']}" for row in rows[:5])])
        entries.append((caption, [top_view(solids, cameras), *media.load_frames(folder / "t0/frames", 5)]))
    plots.contact_sheet(entries, 6, path)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    outputs.claim(args.out, "dataset.json", cli.record(args, unrecorded=["workers"]), {})
    swapped: list[list[Json]] = []
    with ProcessPoolExecutor(max(1, min(args.workers, args.scenes)), initializer=end_with_parent) as pool:
        each = pool.map if args.workers > 1 else map
        scenes = list(tqdm(each(partial(make_scene, args), range(args.scenes)), "rendering", args.scenes, unit="scene"))
        untried = scenes[::-1]  # validation scenes first
        while untried and (wanted := args.counterfactuals - len(swapped)):
            results = each(partial(make_counterfactual, args), untried[:wanted])
            swapped += filter(None, tqdm(results, "swapping", len(untried[:wanted]), unit="scene", leave=False))
            untried = untried[wanted:]
    if swapped:
        files.write_rows(args.out / "counterfactuals.jsonl", itertools.chain(*swapped))
    if len(swapped) < args.counterfactuals:
        warn(f"only {len(swapped)} scenes have four objects and allow both swaps, of {args.counterfactuals} asked for")

    contact_sheet(scenes, args.out / "contact_sheet.png")
    held_out = max(1, args.scenes // 10)
    for split, members in (("train", scenes[:-held_out]), ("val", scenes[-held_out:])):
        rows = (row for scene in members for _, row in json_files.read_rows(scene / "questions.jsonl"))
        files.write_rows(args.out / f"{split}.jsonl", rows)
        count = len(members) * args.trajectories * args.questions
        print(f"{args.out / split}.jsonl: {count} questions about {len(members)} scenes")
    print(f"Contact sheet: {args.out / 'contact_sheet.png'}")


if __name__ == "__main__":
    cli.run(main)
