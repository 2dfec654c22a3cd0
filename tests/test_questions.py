"""The rules of the questions, against VSI-Bench's real answers and against rooms that are worked out by hand."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import render_scenes
from topofuse.common.errors import UserError
from topofuse.scans import boxes, rooms
from topofuse.scans.boxes import Box
from topofuse.scans.questions import KINDS, Balance, Seen, candidates
from topofuse.scans.rooms import Room
from topofuse.scans.scan import Thing

VSIBENCH = Path(__file__).parent.parent.parent / "shared/real/vsibench"
FACING_Y = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])


def thing(name, x, y, size=0.2):
    centre = np.array([x, y, 0.0])
    return Thing(name, centre, Box(centre, np.full(3, size), np.eye(3)))


def asked(kind, things, first_shown=None, glimpses=None, complete=True, frames=1):
    """{question: answer} of all the fair questions. Unless told otherwise, the first frame shows everything."""
    first_shown = dict.fromkeys(range(len(things)), 0) if first_shown is None else first_shown
    seen = Seen([FACING_Y] * frames, first_shown, first_shown | (glimpses or {}))
    rows = candidates(Room(things, complete), seen, [kind], 1000, [0])
    for row in rows:
        if "options" in row:
            assert row["options"].count(row["answer"]) == 1
            assert all(option in row["question"] for option in row["options"])
    return {row["question"]: row["answer"] for row in rows}


# --- Boxes ---


@pytest.mark.parametrize("seed", range(20))
def test_the_gap_is_where_alternating_projections_end(seed):
    rng = np.random.default_rng(seed)
    pair = [Box(rng.uniform(-2, 2, 3), rng.uniform(0, 3, 3), Rotation.random(rng=rng).as_matrix()) for _ in "ab"]

    def onto(box, point):
        return box.centre + np.clip(box.axes @ (point - box.centre), -box.size / 2, box.size / 2) @ box.axes

    point = pair[0].centre
    for _ in range(1000):
        point = onto(pair[0], onto(pair[1], point))
    assert boxes.gap(*pair) == pytest.approx(np.linalg.norm(point - onto(pair[1], point)), abs=1e-3)


def test_a_turned_box_is_fitted_to_its_corners():
    box = Box(np.array([1.0, 2, 3]), np.array([2.0, 0.5, 1]), boxes.yaw_axes(np.radians(31)))
    fitted = boxes.fit_upright(box.corners())
    assert np.allclose(fitted.corners(), box.corners())


# --- Rules ---


def test_only_clear_unique_and_shown_names_are_used():
    names = ["Sofa", "sofa", "chair", "office chair", "wall", "stove", "hidden lamp"]
    things = [thing(name, index, 3, size=0.62) for index, name in enumerate(names)]
    sizes = asked("size", things, dict.fromkeys(range(6), 0))
    assert {re.search(r"of the ([\w ]+),", text)[1] for text in sizes} == {"office chair", "stove"}
    assert set(sizes.values()) == {"62"}


def test_a_picture_is_the_framed_picture():
    found = asked("nearer_to_camera", [thing("picture", 0, 2), thing("sofa", 1, 5)])
    assert all("the framed picture" in question for question in found) and set(found.values()) == {"framed picture"}


def test_a_count_needs_a_complete_list_and_every_instance_shown():
    things = [thing("chair", x, 3) for x in range(3)] + [thing("sofa", 5, 5)]
    assert list(asked("count", things).values()) == ["3"]
    assert not asked("count", things, complete=False) and not asked("count", things, {0: 0, 1: 0, 3: 0})


def test_an_object_that_is_listed_twice_counts_once():
    box = Box(np.zeros(3), np.ones(3), np.eye(3))
    beside = Box(np.array([2.0, 0, 0]), np.ones(3), np.eye(3))
    printers = [Thing("printer", each.centre, each) for each in (box, beside, box, beside)]
    assert Room(printers).categories == {"printer": [0, 1]} and Room(printers[::2]).unique == [0]


def test_a_distance_is_between_boxes_that_do_not_nearly_touch():
    assert list(asked("distance", [thing("a", 0, 0, 1), thing("b", 4, 5, 1)]).values()) == ["5.0"]
    assert not asked("distance", [thing("a", 0, 0, 1), thing("b", 1.1, 0, 1)])
    assert not asked("distance", [thing("a", 0, 0, 1), Thing("b", np.array([4.0, 5, 0]))])


def test_a_relative_distance_takes_the_nearest_instance_and_skips_near_ties():
    def answers(x_of_bed, **options):
        things = [thing("tv", 0, 0), thing("cup", 9, 0), thing("cup", 1, 0), thing("bed", x_of_bed, 0)]
        things += [thing("sink", 3, 0), thing("door", 4, 0)]
        return {answer for text, answer in asked("relative_distance", things, **options).items() if "the tv?" in text}

    assert answers(2) == {"cup"}
    assert answers(1.1) == answers(2, complete=False) == set()
    assert answers(2, first_shown={0: 0, 1: 0, 3: 0, 4: 0, 5: 0}) == set()


@pytest.mark.parametrize(
    "degrees, easy, medium, hard",
    [
        (45, "left", "left", "front-left"),
        (-110, "right", "right", "back-right"),
        (160, None, "back", "back-left"),
        (95, "left", "left", None),
        (-130, "right", None, "back-right"),
        (5, None, None, None),
    ],
)
def test_directions_and_their_margins(degrees, easy, medium, hard):
    angle = np.radians(degrees)
    things = [thing("sofa", 0, 0), thing("tv", 1, 0), thing("lamp", 3 * np.cos(angle), 3 * np.sin(angle))]
    for level, expected in {"easy": easy, "medium": medium, "hard": hard}.items():
        found = asked(f"direction_{level}", things)
        ours = [answer for text, answer in found.items() if "by the sofa and facing the tv" in text]
        assert ours == ([expected] if expected else [])


def test_appearance_order_must_not_turn_on_a_glimpse():
    things = [thing(name, x, 0) for x, name in enumerate(("bed", "cup", "tv", "sink", "cup"))]
    shown = {0: 3, 1: 9, 2: 0, 3: 6, 4: 1}
    assert set(asked("appearance_order", things, shown, frames=10).values()) == {"tv, cup, bed, sink"}
    assert not asked("appearance_order", things, shown, glimpses={3: 3}, frames=10)


def test_single_views():
    things = [thing("bed", -1, 2), thing("tv", 1, 5)]
    assert {(text.split()[6], answer) for text, answer in asked("left_right", things).items()} == {
        ("bed", "left"),
        ("tv", "right"),
    }
    assert set(asked("nearer_to_camera", things).values()) == {"bed"}
    assert not asked("left_right", things, frames=2) and not asked("nearer_to_camera", things, frames=2)

    # The tv is further right in the room, but further left in the image. Then its centre is further, but not its side.
    assert not asked("left_right", [thing("bed", 1, 2), thing("tv", 2, 9)])
    assert not asked("nearer_to_camera", [thing("bed", -2, 3), thing("tv", 1, 4, size=3)])


def test_answers_are_balanced_although_rooms_are_not():
    rng = np.random.default_rng(0)
    balance = Balance()
    rows = []
    for number in range(60):
        things = [thing(name, *rng.uniform(0, 4, 2)) for name in ("bed", "tv", "cup", "sink", "door")]
        shown = dict(enumerate(rng.permutation(5).tolist()))
        fair = candidates(Room(things), Seen([FACING_Y] * 5, shown, shown), KINDS, 5, [number])
        rows += balance.rows({"scene_id": number, "trajectory": 0}, fair, 5)
    assert len({row["id"] for row in rows}) == len({(row["scene_id"], row["question"]) for row in rows}) == 300
    for kind, options in {"direction_hard": 4, "direction_medium": 3, "appearance_order": 4}.items():
        places = Counter(row["options"].index(row["answer"]) for row in rows if row["kind"] == kind)
        assert len(places) == options and max(places.values()) - min(places.values()) <= 2 < min(places.values())


def test_the_renderer_asks_the_same_kinds_about_the_same_scenes(tmp_path):
    def render(name, *kinds):
        flags = ["--scenes", "3", "--frames", "1", "--size", "48", "--trajectories", "1", "--objects", "7", "8"]
        render_scenes.main(["--out", str(tmp_path / name), "--workers", "1", *flags, *kinds])
        return [json.loads(line) for line in (tmp_path / name / "train.jsonl").read_text().splitlines()]

    rows = render("new", "--kinds", "count", "left_right")
    assert {row["kind"] for row in rows} == {"count", "left_right"}
    for row in rows:
        if row["kind"] == "count":
            shape = re.search(r"(\w+)\(s\)", row["question"])[1]
            assert int(row["answer"]) == sum(name.endswith(shape) for name in row["object_names"])
    assert render("paper")[0]["object_coords"] == rows[0]["object_coords"]
    assert "kinds" not in json.loads((tmp_path / "paper/dataset.json").read_text())["flags"]
    assert render("new") == rows  # the kinds are taken from the folder
    for name, kinds in (("new", ["--kinds", "size"]), ("paper", ["--kinds", "size"])):
        with pytest.raises(UserError, match="--kinds was"):
            render(name, *kinds)


# --- VSI-Bench's own answers ---


@pytest.fixture(scope="module")
def vsibench():
    """Each scene as (its room, the objects of each name)."""
    if not VSIBENCH.is_dir():
        pytest.skip("VSI-Bench's boxes are not beside the project")
    scenes = {}
    for path in VSIBENCH.glob("*_meta_info_val.json"):
        for scene_id, scene in json.loads(path.read_text()).items():
            things = []
            by_name = {}
            for name, instances in scene["object_bbox"].items():
                for stored in instances:
                    axes = np.reshape(stored["normalizedAxes"], (3, 3))
                    box = Box(np.array(stored["centroid"]), np.array(stored["axesLengths"]), axes)
                    by_name.setdefault(name, []).append(len(things))
                    things.append(Thing(name, box.centre, box))
            scenes[scene_id] = Room(things), by_name
    return scenes


NAMES = {
    "object_counting": r"How many (.+)\(s\)",
    "object_size_estimation": r"height\) of the (.+), measured",
    "object_abs_distance": r"between the (.+) and the (.+) \(in",
    "object_rel_distance": r"objects \((.+), (.+), (.+), (.+)\) is the closest to the (.+)\?",
    "object_rel_direction": r"standing by the (.+) and facing the (.+), is the (.+?) to (?:my|the left)",
}


def our_answer(kind, level, room, names, instances):
    first = [indices[0] for indices in instances]
    if kind == "object_counting":
        return str(len(room.categories.get(names[0], instances[0])))
    if kind == "object_size_estimation":
        return str(room.centimetres(first[0]))
    if kind == "object_abs_distance":
        return f"{room.gap(*first):.1f}"
    if kind == "object_rel_distance":
        return room.name(room.nearest(first[4], [index for indices in instances[:4] for index in indices]))
    return rooms.direction(room.bearing(first[0], first[1], room.centre(first[2])), level)[0]


def test_the_rules_give_vsibench_s_answers(vsibench):
    total, agreed = Counter(), Counter()
    for line in (VSIBENCH / "questions.jsonl").read_text().splitlines():
        row = json.loads(line)
        kind, level = re.fullmatch(r"(.+?)(?:_(easy|medium|hard))?", row["question_type"]).groups()
        if kind not in NAMES:
            continue
        room, by_name = vsibench[row["scene_name"]]
        names = re.search(NAMES[kind], row["question"]).groups()
        if not set(names) <= by_name.keys():
            continue
        truth = row["ground_truth"]
        if row["options"]:
            truth = row["options"]["ABCD".index(truth)][3:]
        ours = our_answer(kind, level, room, names, [by_name[name] for name in names])
        total[kind] += 1
        agreed[kind] += ours == truth
        if kind == "object_abs_distance":
            agreed["within 0.1"] += abs(float(ours) - float(truth)) < 0.11
    print(total, agreed)
    assert [total[kind] for kind in NAMES] == [564, 951, 830, 693, 954]
    # The published tallies give 560 of the counts. Three more rows have a box too many, or two too few.
    for kind, least in zip([*NAMES, "within 0.1"], [557, 951, 537, 693, 954, 771], strict=True):
        assert agreed[kind] >= least, kind


def test_rooms_with_vsibench_s_own_tallies_give_its_counts(vsibench):
    scenes = {}
    for path in VSIBENCH.glob("*_meta_info_val.json"):
        scenes |= json.loads(path.read_text())
    agreed = 0
    for row in map(json.loads, (VSIBENCH / "questions.jsonl").read_text().splitlines()):
        if row["question_type"] == "object_counting":
            name = re.search(NAMES["object_counting"], row["question"])[1]
            things = [thing(name, x, 0) for x in range(scenes[row["scene_name"]]["object_counts"].get(name, 0))]
            agreed += list(asked("count", things).values()) == [row["ground_truth"]]
    assert agreed >= 560


def test_the_stove_of_41069025(vsibench):
    room, by_name = vsibench["41069025"]
    (stove,), (sofa,), (tv,) = by_name["stove"], by_name["sofa"], by_name["tv"]
    assert room.centimetres(stove) == 62
    assert room.gap(sofa, stove) == pytest.approx(2.81, abs=0.005)
    assert room.bearing(stove, sofa, room.centre(tv)) == pytest.approx(37.7, abs=0.05)
