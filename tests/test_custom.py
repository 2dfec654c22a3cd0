"""A user's own benchmark, in each way that users write one, and lmms-eval's logs."""

import csv
import json

import pytest

from helpers import rows, script, write_rows
from topofuse import benchmarks
from topofuse.common.errors import UserError

CUSTOM = benchmarks.BENCHMARKS["custom"]
SIDES = "Options:\nA. left\nB. right\n"


def item(tmp_path, row, suffix=".jsonl"):
    row = {"media": "a.png", "question": "Where?"} | row
    path = tmp_path / f"items{suffix}"
    if suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            cells = [json.dumps(value) if isinstance(value, list | dict) else value for value in row.values()]
            csv.writer(file, delimiter="," if suffix == ".csv" else "\t").writerows([row, cells])
    else:
        path.write_text(json.dumps([row] if suffix == ".json" else row))
    (found,) = benchmarks.read(CUSTOM, path, "test")
    return found


CASES = [
    (dict(options=["left", "front-left", "right"], answer="front-left"), "front-left", 1),
    (dict(options="left, front-left, right", answer="front-left"), "It is front-left.", 1),
    (dict(options=["left", "front-left", "right"], answer="left"), "front-left", 0),
    (dict(options=["Point B", "Point A"], answer="Point B"), "Point A", 0),
    (dict(options=["Point B", "Point A"], answer="Point B"), "Point B", 1),
    (dict(options=["Point B", "Point A"], answer="Point B"), "A", 1),
    (dict(options=["<", ">"], answer="<"), ">", 0),
    (dict(answer="<"), ">", 0), (dict(answer="<"), "<", 1),
    (dict(answer=True), "yes", 1), (dict(answer="true"), "Yes.", 1), (dict(answer=False), "yes", 0),
    (dict(answer="2.5 m"), "2.5", 1), (dict(answer="2.5 m"), "250 cm", 1), (dict(answer="2.5 m"), "2.5 cm", 0),
    (dict(answer="1,200"), "1200", 1), (dict(answer=1200), "1,200", 1),
    (dict(answer=25), "twenty-five", 1), (dict(answer=0), "zero", 1), (dict(answer="-3"), "3", 0),
    (dict(answer="cafe\u0301"), "caf\u00e9", 1),
    (dict(answer=["sofa", "couch"], media=None, image="a.png"), "couch", 1),
    (dict(answer=["sofa", "couch"]), "chair", 0), (dict(answer="sofa"), "<answer>sofa</answer>", 1),
    (dict(options=["left", "right"], answer="left"), "front-left", 0),
    (dict(options=["left", "right", "back"], answer="left"), "not left", 0),
    (dict(options=["1", "2", "3"], answer="B"), "-2", 0), (dict(answer="(1.5, 2)"), "(1, 5.2)", 0),
    (dict(question="Where? A. left B. right", answer="B"), "B. right", 1),
    (dict(question="Where?\n(A) left\n(B) right\nPick one.", answer="B"), "right", 1),
    (dict(options="A. Walk to point B. Then turn\nB. Stay", answer="B"), "Stay", 1),
]  # fmt: skip


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv"])
def test_a_reply_scores_as_a_person_would_have_it(tmp_path, suffix):
    for row, reply, score in CASES:
        assert CUSTOM.score(item(tmp_path, row, suffix), reply)[0] == score, (row, reply)


@pytest.mark.parametrize(
    "options",
    [dict(choices=["left", "right"]), dict(A="left", B="right"), dict(options={"A": "left", "B": "right"}),
     dict(options=["A) left", "B) right"]), dict(options="A) left B) right"), dict(option_a="left", option_b="right"),
     dict(option1="left", option2="right"), dict(choice_0="left", choice_1="right"), {"(A)": "left", "(B)": "right"},
     dict(candidates="['left' 'right']"), dict(options="a) left b) right"), dict(options="{1: 'left', 2: 'right'}")],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_options_are_asked_however_they_are_written(tmp_path, options, suffix):
    for answer in ("right", "B", "(b)"):
        found = item(tmp_path, options | {"answer": answer}, suffix)
        assert SIDES in found.prompt
        assert [CUSTOM.score(found, reply)[0] for reply in ("right", "B", "left", "A")] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "row, cause",
    [
        (dict(options=["1", "2", "3", "4"], answer=1), "may be the text of option A, or the number of another"),
        (dict(options=["left", "right"], answer=1), "letter or the text of exactly one option"),
        (dict(options=["B", "A"], answer="A"), "exactly one option"),
        (dict(answer=[120, 45]), "one point or several numbers"),
        (dict(options="left", answer="A"), "the one option"),
        (dict(answer="2,5"), "one number or several"),
        (dict(answer="x", media="https://example.invalid/a.png"), "web address"),
        (dict(answer="x", A="left", C="right"), "option B is empty"),
    ],
)
def test_what_is_ambiguous_gets_a_message(tmp_path, row, cause):
    with pytest.raises(UserError, match=rf"items\.jsonl:1: .*{cause}"):
        item(tmp_path, row)


def test_a_long_list_of_frames_in_a_cell_and_a_letter_without_options(tmp_path, capsys):
    found = item(tmp_path, dict(media=";".join(f"frame_{n:06}.jpg" for n in range(32)), answer="B"), ".csv")
    assert len(found.media.files) == 32 and "a letter for an answer and no options" in capsys.readouterr().err


def test_no_scorer_sees_reasoning_whether_or_not_it_ends(tmp_path, capsys):
    data = write_rows(tmp_path / "items.jsonl", [dict(media="a.png", question="How many?", answer=3)] * 3)
    said = ["<think>Frame 1 shows them</think>3", "Frame 1 shows them</think>3", "<think>There are 3 frames, and"]
    given = write_rows(tmp_path / "given.jsonl", [dict(id=n, prediction=text) for n, text in enumerate(said, 1)])
    out = script("evaluate score", benchmark="custom", data=data, predictions=given, out=tmp_path / "out")
    assert [row["score"] for row in rows(out / "predictions.jsonl")] == [1, 1, 0]
    assert "raise --max-new-tokens" in capsys.readouterr().err


def test_score_reads_the_sample_log_of_lmms_eval(tmp_path):
    items = [{"id": f"q{n}", "media": "a.png", "question": "How many?", "answer": n} for n in (3, 5, 8)]
    logged = [
        {"doc_id": 2, "target": "8", "filtered_resps": ["eight"]},
        {"doc_id": 0, "target": "3", "filtered_resps": "9"},
        {"doc_id": 0, "target": "5", "filtered_resps": ["5"], "doc": {"id": "q5"}},
    ]
    flags = dict(
        benchmark="custom", data=write_rows(tmp_path / "items.jsonl", items), predictions=tmp_path / "log.jsonl"
    )
    write_rows(tmp_path / "log.jsonl", logged)
    scored = rows(script("evaluate score", out=tmp_path / "out", **flags) / "predictions.jsonl")
    assert [(row["id"], row["score"]) for row in scored] == [("q3", 0), ("q5", 1), ("q8", 1)]
    assert json.loads((tmp_path / "out/results.json").read_text())["scorer"] == "custom/4"

    write_rows(tmp_path / "log.jsonl", [logged[0] | {"doc_id": 1}])
    with pytest.raises(UserError, match="another task, split or order"):
        script("evaluate score", out=tmp_path / "other", **flags)
