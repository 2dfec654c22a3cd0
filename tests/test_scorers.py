"""Scores against those recorded from the public scorers, and against their documented check values."""

import csv
import json
import shutil

import numpy as np
import pytest

import evaluate
from helpers import ROOT, rows, script, write_rows
from topofuse.benchmarks import BENCHMARKS, replies
from topofuse.benchmarks.item import Item
from topofuse.benchmarks.prompts import inline_options
from topofuse.common.errors import UserError
from topofuse.media.references import Media

RECORDED = ROOT / "tests/data/scores"


def results(folder, name="results.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("name, data", [("vsibench", ""), ("cvbench", "rows.jsonl"), ("mindcube", "")])
def test_every_recorded_score_and_total(name, data, tmp_path):
    predictions = RECORDED / name / "predictions.jsonl"
    script("evaluate score", benchmark=name, data=RECORDED / name / data, predictions=predictions, out=tmp_path)
    assert {row["id"]: row["score"] for row in rows(tmp_path / "predictions.jsonl")} == pytest.approx(
        {str(row["id"]): row["expected_score"] for row in rows(predictions)}
    )
    result = results(tmp_path)
    assert result["overall"] == pytest.approx(results(RECORDED, "expected_overall.json")[name], abs=1e-9)
    assert not result["partial"] and 0 < result["unparsed_share"] < 1
    assert all(task["chance"] is None or 0 < task["chance"] <= 50 for task in result["tasks"].values())


def test_relative_accuracy_keeps_the_public_codes_ties():
    pairs = [(3, 2), (5, 4), (6, 5), (7, 5), (11, 10), (29, 20), (2, 1)]
    assert [replies.relative_accuracy(*pair) for pair in pairs] == [0.1, 0.6, 0.6, 0.3, 0.9, 0.1, 0]


def scores(name, task, answer, texts, options=0):
    item = Item("0", task, "scene", "?", answer, Media(), ("left", "right", "front", "back")[:options])
    return [BENCHMARKS[name].score(item, text)[0] for text in texts], [
        BENCHMARKS[name].lenient(item, text)[0] for text in texts
    ]


def test_official_and_lenient_readings():
    assert scores("vsibench", "t", "B", ["B. right", "b", "(B)", "It is on the right", ""], 4) == (
        [1, 1, 0, 0, 0],
        [1, 1, 1, 1, 0],
    )
    assert scores("vsibench", "t", "2", ["2.0 m", "2.0m", "two", "nan"]) == ([1, 0, 0, 0], [1, 1, 1, 0])
    assert scores("cvbench", "t", "C", ["(C)", "Answer: C", "The answer is C"], 4) == ([1, 0, 1], [1, 1, 1])
    assert scores("cvbench", "t", "A", ["Option A fits", "A is correct, not B", "I pick A as it is"], 4)[1] == [1, 1, 1]
    assert scores("cvbench", "t", "B", ["Based on it, C"], 4) == ([1], [0])
    assert scores("blink", "t", "B", [" ((b)", "The answer is B", "A box: B"], 2) == ([1, 0, 0], [1, 1, 1])
    assert scores("sparbench", "position_matching", "A", ["a", "(A)", "Answer: B", ""], 4) == (
        [1, 0, 1, 1],
        [1, 1, 0, 0],
    )
    assert scores("sparbench", "depth_prediction_oc", "2", ["2 or 9 m^2", "none"])[0] == [1, 0]
    assert scores("sparbench", "depth_prediction_oc_mv", "9", ["2 or 9 m^2"])[0] == [1]
    assert scores("sparbench", "depth_prediction_oc", "0", ["0.3"])[0] == [0.5]


def test_camera_motion_swaps_the_roles():
    truth = "move_right:1,move_up:0,move_forward:0.3,rotate_left:20,rotate_up:0"
    texts = ["move_right:2,rotate_left:20,move_back:5", truth, truth.replace(",", ", "), "move_right:1,oops"]
    official, lenient = scores("sparbench", "view_change_infer", truth, texts)
    assert official == pytest.approx([0.72, 1, 0.7, 0]) and lenient[2] == 1


@pytest.mark.parametrize(
    "reply, letter",
    [("A. no, C. yes", "C"), ("from the USA.", "A"), ("<Answer>my answer is B or C</Answer> D", "B"),
     ("x\nAnswer: D\nbut C", "D"),
     ("so **E** not A", "E"), ("so Answer:B not A", "B"), ("the answer is C not D", "C"), ("<answer>B</answer>", "B"),
     ("not A\nso C or D\nok", "C"), ("none", None)],
)  # fmt: skip
def test_mindcubes_rules_in_their_order(reply, letter):
    assert replies.mindcube_letter(reply) == letter


@pytest.mark.parametrize(
    "question, options",
    [
        ("Is plan A. good? A. Door B. Red sofa C. Desk", ("Door", "Red sofa", "Desk")),
        ("Where?\nA. left, above\nB. right, below\nAnswer A or B.", ("left, above", "right, below")),
        ("Where? (A) left (B) right\nPick one.", ("left", "right")),
        ("Is plan A. good?", ("", "", "", "")),
        ("Where?", ("", "", "", "")),
    ],
)
def test_the_options_that_a_question_lists(question, options):
    assert inline_options(question) == options


@pytest.mark.parametrize(
    "reply, value",
    [
        ("twenty-five", 25),
        ("Twenty five chairs.", 25),
        ("about ninety", 90),
        ("one hundred and twenty centimeters", 120),
        ("a thousand", 1000),
        ("two point five", 2.5),
        ("three and a half meters", 3.5),
        ("minus four", -4),
        ("There are seventeen, not 3.", 17),
        ("zero", 0),
        ("1,200 cm", 1200),
        ("It is .5 m, or 2", 0.5),
        ("2-3", 2),
        ("-1.5", -1.5),
        ("The area in m² is 12", 12),
        ("Twenty\nOne of them is hidden.", 20),
        ("red cube: (1.2, 7.5, 0.4)\nforty", 40),
    ],
)
def test_a_folder_of_scenes_reads_the_first_number_in_digits_or_words(reply, value):
    item = Item("0", "count", "scene", "?", str(value), Media())
    assert BENCHMARKS["synspat"].score(item, reply) == (1, True)
    assert BENCHMARKS["synspat"].score(item, "someone often counts") == (0, False)


def test_the_debiased_subset_comes_from_the_same_predictions(tmp_path):
    data, items = shutil.copytree(RECORDED / "vsibench", tmp_path / "data"), rows(RECORDED / "vsibench/test.jsonl")
    (data / "pruned_ids.txt").write_bytes("\r\n".join(str(item["id"]) for item in items[::3]).encode("utf-8-sig"))
    flags = dict(benchmark="vsibench", data=data, predictions=data / "predictions.jsonl")
    full, subset = (results(script("evaluate score", split=s, out=tmp_path / s, **flags)) for s in ("full", "debiased"))
    kept = write_rows(tmp_path / "kept.jsonl", [item for i, item in enumerate(items) if i % 3])
    alone = results(
        script(
            "evaluate score",
            **flags
            | dict(
                data=kept, split="full", out=tmp_path / "alone", predictions=tmp_path / "debiased/predictions.jsonl"
            ),
        )
    )
    assert full["averages"]["debiased"]["score"] == subset["overall"] == alone["overall"] != full["overall"]


def test_prediction_files_with_faults(tmp_path):
    good = rows(RECORDED / "vsibench/predictions.jsonl")
    flags = dict(benchmark="vsibench", data=RECORDED / "vsibench", out=tmp_path / "out")
    for extra, message in (
        (good[0] | {"id": 0.0}, "used twice"),
        ({"id": 999, "prediction": "A"}, "no id '999'"),
        ({"id": 7}, "'prediction' is missing"),
    ):
        with pytest.raises(UserError, match=rf"p\.jsonl:4: .*{message}"):
            script("evaluate score", predictions=write_rows(tmp_path / "p.jsonl", [*good[:3], extra]), **flags)
    result = results(script("evaluate score", predictions=write_rows(tmp_path / "p.jsonl", good[:3]), **flags))
    assert result["partial"] and (result["count"], result["of"]) == (3, len(good))


# --- compare ---


def scored_run(root, name, right, question="Which?"):
    """Ten questions about each of 40 scenes, all answered alike within a scene."""
    items = [
        {
            "id": i,
            "media": f"{i // 10}.mp4",
            "question": question,
            "options": ["x", "y"],
            "answer": "A",
            "task": "50%_<b>",
        }
        for i in range(400)
    ]
    predictions = [{"id": i, "prediction": "A" if right[i // 10] else "B"} for i in range(10 * len(right))]
    flags = dict(data=write_rows(root / "items.jsonl", items), predictions=write_rows(root / "p.jsonl", predictions))
    return script("evaluate score", benchmark="custom", out=root / name, **flags)


def test_compare_pairs_scenes_and_averages_seeds(tmp_path):
    scenes = np.arange(40)
    base, *seeds = (scored_run(tmp_path, f"run{n}", scenes < n) for n in (20, 24, 28))
    for seed in seeds:
        changed = results(seed) | {"protocol": results(base)["protocol"] | {"frames": 8}}
        (seed / "results.json").write_text(json.dumps(changed))
    evaluate.main(["compare", str(base), f"@tuned$_&={seeds[0]},{seeds[1]}"])
    (out,) = tmp_path.glob("compare-*")
    first, tuned = (arm["overall"] for arm in results(out, "comparison.json")["arms"].values())
    assert first["value"] == 50 and first["high"] - first["low"] == pytest.approx(2 * 1.96 * 50 / 40**0.5, rel=0.15)
    gain = 50 * ((scenes >= 20) & (scenes < 24)) + 50 * ((scenes >= 20) & (scenes < 28))
    change = tuned["difference"]
    assert (tuned["value"], tuned["two_se"], change["value"], change["two_se"]) == pytest.approx((65, 10, 15, 10))
    assert change["low"] > 0 and change["high"] - change["low"] == pytest.approx(
        2 * 1.96 * gain.std() / 40**0.5, rel=0.15
    )

    table = list(csv.DictReader((out / "table.csv").open()))
    assert [(row["run"], row["frames"]) for row in table[::2]] == [("run20", "unknown"), ("'@tuned$_&", "8")]
    assert (
        r"@tuned\$\_\&" in (out / "table.tex").read_text() and r"50\%\_\textless{}b" in (out / "table.tex").read_text()
    )
    assert "65.0 ± 10.0" in (out / "table.md").read_text() and "<b>" not in (out / "table.md").read_text()
    assert (out / "compare.png").stat().st_size > 5000


def test_compare_refuses_other_items_prompts_and_scorers(tmp_path):
    base, other = (scored_run(tmp_path, name, [True] * 40) for name in ("base", "scorer"))
    (other / "results.json").write_text(json.dumps(results(other) | {"scorer": "custom/0"}))
    scored_run(tmp_path, "items", [True] * 39), scored_run(tmp_path, "prompts", [True] * 40, "What?")
    for name in ("items", "prompts", "scorer"):
        with pytest.raises(UserError, match=f"differ in their {name}"):
            evaluate.main(["compare", str(base), str(tmp_path / name)])
