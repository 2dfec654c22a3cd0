"""Questions about lettered circles, against the pixels that were drawn and depth maps that are made by hand."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from helpers import rows, write_rows
from recipes import train_pointing
from scan_files import run_import, save, split
from test_cells import LEVEL, floors, set_up, write_views
from topofuse import benchmarks
from topofuse.common.errors import LeftOut, UserError
from topofuse.data import marks, seen
from topofuse.data.scenes import by_clip, read_questions
from topofuse.media.references import File
from topofuse.scans.questions import Balance, Seen, candidates
from topofuse.scans.rooms import Room

WIDTH, HEIGHT = 480, 320
INTRINSICS = [[400, 0, WIDTH / 2], [0, 400, HEIGHT / 2], [0, 0, 1]]


def metres(number):
    """Each pixel's depth, in 4 x 4 blocks. As in a room, the lower ones tend to be nearer."""
    blocks = np.linspace(0.7, -0.7, 4)[:, None] + 0.4 * np.random.default_rng(number).normal(size=(4, 4))
    return np.kron(3 * np.exp(blocks).round(2), np.ones((HEIGHT // 4, WIDTH // 4)))


def write_photos(folder, count, pose=LEVEL):
    views = [(np.full((HEIGHT, WIDTH, 3), 120 + number, np.uint8), metres(number)) for number in range(count)]
    return write_views(folder, views, INTRINSICS, pose)


@pytest.fixture(scope="module")
def marked(tmp_path_factory, no_sheet):
    folder = tmp_path_factory.mktemp("marks")
    return run_import("plain", write_photos(folder, 8), folder / "data", "--kinds", "nearer_mark", "--val-share", "0.3")


def named_pixels(question):
    """The (x, y) of the two marks that it names."""
    letters = re.search("labeled by (.) and (.)", question.text).groups()
    size = question.clip.frames(1)[0].size
    return (question.clip.marks()[["ABCDEF".index(letter) for letter in letters]] * size).astype(int)


@pytest.mark.parametrize("turns", [0, 1])
def test_the_answer_is_the_nearer_of_the_circles_that_the_picture_shows(turns, tmp_path, no_sheet):
    rolled = np.linalg.matrix_power([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], turns) @ LEVEL
    scans = write_photos(tmp_path, 4, rolled)
    data = run_import("plain", scans, tmp_path / "data", "--kinds", "nearer_mark", "--keep-suspect")
    asked = [question for question in read_questions(data, "all") if question.text]
    assert {question.answer for question in asked} == {"A", "B"}
    for question in asked:
        picture = np.asarray(question.clip.frames(1)[0]).astype(int)
        depth = np.rot90(metres(int(question.clip.scene_id)), -turns)
        assert picture.shape[:2] == depth.shape
        is_red = picture[..., 0] - picture[..., 1] > 60
        first, second = (depth[y, x] for x, y in named_pixels(question))
        assert (second / first if question.answer == "A" else first / second) > 1.199
        for x, y in named_pixels(question):
            assert is_red[y, x + 3 : x + 8].any() and is_red[y - 7 : y - 2, x].any() and not is_red[y, x]


def test_each_mark_has_its_own_letter_above_it():
    points = np.array([[0.1 + 0.15 * number, 0.5] for number in range(6)])
    size = (1000, 600)

    def glyphs(order):
        picture = np.asarray(marks.drawn(Image.new("RGB", size, "blue"), points[order], np.random.default_rng(0)))
        spots = (marks.labels(size, points) * size).round().astype(int)
        return [picture[y - 20 : y + 20, x - 10 : x + 10].tobytes() for x, y in spots]

    assert len(set(glyphs([0, 1, 2, 3, 4, 5]))) == 6
    assert glyphs([5, 4, 3, 2, 1, 0]) == glyphs([0, 1, 2, 3, 4, 5])[::-1]


def test_marks_avoid_edges_and_missing_depth():
    depth = metres(0)
    depth[:, : WIDTH // 2] = 0
    for seed in range(20):
        for x, y in (marks.scatter(depth, np.random.default_rng(seed)) * (WIDTH, HEIGHT)).astype(int):
            under = depth[y - 3 : y + 4, x - 3 : x + 4]
            assert 0 < under.max() <= 1.1 * under.min()
    assert marks.scatter(np.zeros((HEIGHT, WIDTH)), np.random.default_rng(0)) is None


@pytest.mark.parametrize("size", [(1242, 375), (2000, 200), (200, 2000), (8, 8)])
def test_every_circle_and_letter_lies_inside_a_picture_of_any_shape(size):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        points = marks.scatter(np.ones(size[::-1]), rng)
        centres = np.concatenate([points, marks.labels(size, points)]) * size
        reach = 6 * max(size) / 500
        assert (centres >= reach).all() and (centres <= np.array(size) - reach).all()
        assert marks.drawn(Image.new("RGB", size), points, rng).size == size


def test_an_import_says_why_it_drew_no_marks(tmp_path, no_sheet, capsys):
    scans = write_photos(tmp_path, 2)
    sparse = (1000 * metres(0)).astype(np.uint16)
    sparse[::4] = 0
    save(sparse, tmp_path / "depth/0.png")
    run_import("plain", scans, tmp_path / "data", "--kinds", "nearer_mark")
    assert "0: no marks were drawn" in capsys.readouterr().err


def test_a_photo_that_was_trained_on_is_known_with_other_marks_or_none(marked, tmp_path, no_sheet):
    trained = seen.Seen(seen.record_of(by_clip(read_questions(marked, "train"))))
    again = run_import("plain", marked.parent / "scans.jsonl", tmp_path, "--kinds", "nearer_mark", "--seed", "1")
    for name, expected in (("train", True), ("val", False)):
        for row in split(marked, name):
            assert trained.shows(File(again / row["image_path"])) == expected
            assert trained.shows(File(marked.parent / f"{row['scene_id']}.png")) == expected


@pytest.mark.parametrize(
    ("pair", "reply", "letter"),
    [
        ((0, 1), "A is closer than B", "A"),
        ((2, 4), "E is closer.", "B"),
        ((1, 0), "A is closer", "B"),
        ((1, 0), "A", "A"),
        ((1, 0), "B. A is closer", "B"),
    ],
)
def test_a_reply_may_give_an_options_letter_or_its_words(marked, pair, reply, letter):
    benchmark = benchmarks.BENCHMARKS["synspat"]
    item = replace(benchmarks.read(benchmark, marked, "all")[0], prompt=marks.question(*pair), answer=letter)
    assert benchmark.score(item, reply) == (1, True)


def test_a_row_of_this_kind_in_other_words_is_guessed_blindly(marked, tmp_path):
    copy = shutil.copytree(marked, tmp_path / "copy")
    own = {"question": "Is the mark on the vase closer?", "answer": "yes", "options": ["yes", "no"]}
    own |= {"kind": "nearer_mark", "object_names": [*"abcdefg", "vase"], "object_coords": [[0, 0, 0]] * 8}
    for name in ("train", "val"):
        write_rows(copy / f"{name}.jsonl", [row | own for row in split(copy, name)])
    assert floors(copy)["flat_floor"] == 100


def test_an_import_draws_nothing_unless_it_is_asked_to(tmp_path, no_sheet):
    data = run_import("plain", write_photos(tmp_path, 2), tmp_path / "data")
    assert {row["kind"] for row in split(data, "train")} == {"nearer_cell"}
    assert (data / "scenes/0/t0/frames/000.png").read_bytes() == (tmp_path / "0.png").read_bytes()


def test_the_lower_mark_is_the_nearer_one_in_half_of_the_questions():
    balance = Balance()
    agrees = []
    for number in range(100):
        view = Seen([LEVEL], depth=metres(number), marks=marks.scatter(metres(number), np.random.default_rng(number)))
        fair = candidates(Room([]), view, ["nearer_mark"], 15, [number])
        for row in balance.rows({"scene_id": number, "trajectory": 0}, fair, 15):
            if not row["question"]:
                continue
            first, second = (view.marks[mark, 1] for _, mark in marks.mentions(row["question"]))
            agrees.append((first > second) == (row["answer"] == "A"))
    assert len(agrees) > 100 and np.mean(agrees) == pytest.approx(0.5, abs=0.03)


def test_the_prompt_is_the_one_that_a_file_of_such_questions_gets(marked, tmp_path):
    row = {
        "question": "Two points are circled on the image, labeled by A and B beside each circle. "
        "Which point is closer to the camera?",
        "options": ["A is closer", "B is closer"],
        "answer": "B is closer",
    }
    write_rows(tmp_path / "own.jsonl", [row])
    (item,) = benchmarks.read(benchmarks.BENCHMARKS["custom"], tmp_path / "own.jsonl", "val")
    assert (item.prompt, item.answer) == (marks.question(0, 1), marks.OPTIONS[1])


def test_the_flat_floor_finds_a_rule_on_the_marks_places(marked, tmp_path):
    copy = shutil.copytree(marked, tmp_path / "copy")
    for name in ("train", "val"):
        made_up = []
        for row in {row["scene_id"]: row for row in split(copy, name)}.values():
            points = json.loads((copy / "scenes" / row["scene_id"] / "scene.json").read_text())["trajectories"][0]
            for first, second in np.argwhere(1 - np.eye(6)):
                answer = "AB"[points["marks"][first][0] > points["marks"][second][0]]
                asked = {"question": marks.question(first, second), "answer": answer, "options": ["A", "B"]}
                made_up.append(row | asked | {"id": f"{row['id']}{first}{second}", "kind": "nearer_mark"})
        write_rows(copy / f"{name}.jsonl", made_up)
    assert floors(copy)["flat_floor"] == 100


def test_the_targets_at_the_letters_are_the_marks_depths_and_their_labels_tokens(smolvlm, marked, tmp_path):
    run, _, _ = set_up(tmp_path, model=smolvlm, data=marked, read_out=1)
    decode = run.data.backbone.tokenizer.decode
    for row in run.data.rows[::3]:
        sample = run.load(row)
        depths = np.log(metres(int(row.question.clip.scene_id)))
        first, second = (depths[y, x] - depths.mean() for x, y in named_pixels(row.question))
        tokens = sample.per_token["read_cells"][:, 0].isfinite().nonzero()[:, 0]
        assert re.search("labeled by . and .$", decode(sample.ids[: tokens[1] + 1]))
        expected = [[first / 0.3, np.nan], [second / 0.3, (second - first) / 0.55]]
        np.testing.assert_allclose(sample.per_token["read_cells"][tokens], expected, atol=0.01)

        sample = train_pointing.load_sample(run.data, False, row)
        for token in sample.per_token["pointing"][:, 0].isfinite().nonzero()[:, 0]:
            x, y = row.question.clip.marks()["ABCDEF".index(decode(sample.ids[: token + 1])[-1])]
            number = int(sample.visual[: int(sample.per_token["pointing"][token])].sum())
            assert divmod(number, 8) == (int(8 * (y - 23.5 * WIDTH / 500 / HEIGHT)), int(8 * x))


def test_a_question_about_a_mark_whose_letter_the_crop_removes_is_left_out(models, marked, tmp_path):
    copy = shutil.copytree(marked, tmp_path / "copy")
    first = next(row for row in rows(copy / "train.jsonl") if row["question"])
    Image.new("RGB", (HEIGHT, 2 * HEIGHT)).save(copy / first["image_path"] / "000.jpg")  # its outer quarters go
    scene_file = copy / "scenes" / first["scene_id"] / "scene.json"
    scene = json.loads(scene_file.read_text())
    scene["trajectories"][0]["marks"] = [[0.1 + 0.15 * number, 0.26 if number == 2 else 0.5] for number in range(6)]
    scene_file.write_text(json.dumps(scene))
    write_rows(
        copy / "train.jsonl", [first | {"id": str(mark), "question": marks.question(0, mark)} for mark in (1, 2)]
    )
    run, _, _ = set_up(tmp_path / "run", model=models["qwen35"], data=copy, resize="crop:128")
    assert run.load(run.data.rows[0]).answer.any()
    with pytest.raises(LeftOut, match="mark C"):
        run.load(run.data.rows[1])

    for wrong in (None, [[0.5, 0.5]], [[0.5, 200]] * 6, "A"):
        scene["trajectories"][0]["marks"] = wrong
        scene_file.write_text(json.dumps(scene))
        with pytest.raises(UserError, match="has no marks"):
            run.load(run.data.rows[0])
