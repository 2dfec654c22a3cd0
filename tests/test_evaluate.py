import json
import shutil

import pytest

from helpers import ROOT, python, rows, script, write_rows
from topofuse.benchmarks import synspat
from topofuse.benchmarks.item import Item
from topofuse.common.errors import UserError
from topofuse.data import answers
from topofuse.data.scenes import Question, read_questions

LEFT = Question("a", None, "Is the red cube to the left of the blue sphere?", "no", "relative_position")
CLOSER = Question(
    "b", None, "Which is closer to the red cube, the blue sphere or the cyan cube?", "the cyan cube", "distance_order"
)


@pytest.mark.parametrize(
    "question, reply, choice, score",
    [
        (LEFT, "No.", "no", 1), (LEFT, " yes, no doubt", "yes", 0), (LEFT, "I do not know", None, 0),
        (LEFT, "", None, 0),
        (CLOSER, "Cyan cube.", "cyan cube", 1), (CLOSER, "The red cube is closer to the cyan cube", "cyan cube", 1),
        (CLOSER, "the blue sphere, not the cyan cube", "blue sphere", 0), (CLOSER, "the cube", None, 0),
        (CLOSER, "blue sphere: (1.0, 7.5, 0.4)\ncyan cube: (-1.0, 6.5, 0.4)\nthe cyan cube", "cyan cube", 1),
    ],
)  # fmt: skip
def test_a_reply_counts_by_the_first_option_it_names(question, reply, choice, score):
    choice = {"yes": 0, "no": 1, "blue sphere": 0, "cyan cube": 1}.get(choice)
    item = Item(question.id, question.kind, "", question.text, question.answer, None, answers.options(question))
    assert (answers.choice(question, reply), synspat.score(item, reply)[0]) == (choice, score)


def test_results_follow_from_the_predictions_and_a_cut_log_resumes(smolvlm, data, tmp_path):
    flags = dict(model=smolvlm, benchmark="synspat", data=data, split="train", limit=6, out=tmp_path, max_new_tokens=3)
    whole = rows(script("evaluate run", **flags) / "predictions.jsonl")
    questions = rows(data / "train.jsonl")[:6]
    assert [row["id"] for row in whole] == [row["id"] for row in questions]

    known = [row | {"prediction": row["answer"] if i < 3 else "?"} for i, row in enumerate(whole[:4])]
    with write_rows(tmp_path / "predictions.jsonl", known).open("a") as file:
        file.write('{"id": "s_')
    resumed = rows(script("evaluate run", **flags) / "predictions.jsonl")
    assert [row["prediction"] for row in resumed[:4]] == [row["prediction"] for row in known]
    assert resumed[4:] == whole[4:]
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["overall"], results["count"], results["unparsed_share"], results["partial"]) == (50, 6, 0.5, True)
    assert [results["tasks"][kind]["score"] for kind in ("relative_position", "distance_order")] == pytest.approx(
        [200 / 3, 100 / 3]
    )


def test_question_files_as_other_tools_save_them(data, tmp_path):
    root = shutil.copytree(data, tmp_path / "data")
    clean = read_questions(root, "val")
    saved = [
        row | {"image_path": row["image_path"].replace("/", "\\"), "trajectory": "0", "note": 1}
        for row in rows(root / "val.jsonl")
    ]
    (root / "val.jsonl").write_bytes("".join(json.dumps(row) + "\r\n\r\n" for row in saved).encode("utf-8-sig"))
    assert read_questions(root, "val") == clean


@pytest.mark.parametrize(
    "change, message",
    [({"question": None}, "'question' is missing"), ({"object_coords": [[0, 1]]}, "object_coords"),
     ({"image_path": "gone"}, "does not exist"), ({}, "used twice")],
)  # fmt: skip
def test_a_bad_row_is_named(data, tmp_path, change, message):
    root, first = shutil.copytree(data, tmp_path / "data"), rows(data / "val.jsonl")[0]
    write_rows(root / "val.jsonl", [first, first | {"id": "other" if change else first["id"]} | change])
    with pytest.raises(UserError, match=rf"val\.jsonl:2: .*{message}"):
        read_questions(root, "val")


def test_a_mistake_is_one_line_without_a_traceback(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    done = python(ROOT / "render_scenes.py", "--out", tmp_path, check=False)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "holds no dataset.json" in done.stderr
    done = python(ROOT / "render_scenes.py", "--out", tmp_path, "--scenes", "1", check=False)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "--scenes: must be from 2 to" in done.stderr
