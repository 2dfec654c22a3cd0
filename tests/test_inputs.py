"""Every JSON input as other tools save it, the limits, and text that must stay text."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from helpers import ROOT, conversation, load, log, noise, rows, script, write_rows
from topofuse import benchmarks
from topofuse.common import json_files, limits
from topofuse.common.errors import UserError
from topofuse.data.scenes import fingerprint_questions, read_questions
from topofuse.media.images import Stills
from topofuse.media.resize import Resize
from topofuse.model.inputs import about_clip, ask_again
from topofuse.reports import pages, plots, tables
from topofuse.reports.comparison import comparison

PATH_KEYS = ("image_path", "media", "image", "images", "video")


def retyped(key, value):
    if key in PATH_KEYS:
        paths = [path.replace("/", "\\") for path in (value if isinstance(value, list) else [value])]
        return paths[0] if len(paths) == 1 else paths
    if key == "conversations":
        return [turn | {"value": retyped("value", turn["value"])} for turn in value]
    return int(value) if isinstance(value, str) and value.isdigit() else value


def resave(path, table):
    """With a byte order mark, CRLF, blank lines, backslashes, numbers for digits, bare paths and extra keys."""
    table = [{key: retyped(key, value) for key, value in row.items()} | {"note": [{"é": None}]} for row in table]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table) + "\n \n"
    text = lines if path.suffix == ".jsonl" else json.dumps(table, indent=2, ensure_ascii=False)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mes photos é").mkdir()
    for index, image in enumerate(noise(2)):
        image.save(tmp_path / f"mes photos é/{index}.png")
    return [
        {"id": "7", "media": ["mes photos é/0.png"], "question": "How many?", "answer": "3"},
        {"id": "8", "media": ["mes photos é/0.png", "mes photos é/1.png"], "question": "Which?", "answer": "B",
         "options": ["left", "right"]},
    ]  # fmt: skip


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_a_users_benchmark_and_predictions(own, tmp_path, suffix):
    guesses = [{"id": "7", "prediction": "3"}, {"id": "8", "prediction": "A"}]
    clean = write_rows(tmp_path / "q.jsonl", own), write_rows(tmp_path / "p.jsonl", guesses)
    saved = resave(tmp_path / f"q2{suffix}", own), resave(tmp_path / f"p2{suffix}", guesses)
    ours, theirs = (benchmarks.read(benchmarks.BENCHMARKS["custom"], files[0], "test") for files in (saved, clean))
    assert ours == theirs
    for index, (questions, predictions) in enumerate((clean, saved)):
        out = script(
            "evaluate score", benchmark="custom", data=questions, predictions=predictions, out=tmp_path / str(index)
        )
        assert [(row["id"], row["score"]) for row in rows(out / "predictions.jsonl")] == [("7", 1), ("8", 0)]


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_conversations_train_the_same_from_any_working_directory(own, smolvlm, tmp_path, suffix, monkeypatch):
    table = [conversation("<image>" * len(row["media"]) + "Count.", "3", images=row["media"], id="1") for row in own]
    write_rows(tmp_path / "clean.jsonl", table), resave(tmp_path / f"saved{suffix}", table)
    flags = dict(model=smolvlm, geometry="none", batch_size=2, workers=0)
    clean = script("train_fusion", data=tmp_path / "clean.jsonl", out=tmp_path / "a", **flags)
    monkeypatch.chdir(tmp_path / "mes photos é")
    script("train_fusion", data=f"../saved{suffix}", out="../b", **flags)
    assert log(tmp_path / "b")[0]["loss"] == log(clean)[0]["loss"] and not log(clean)[0]["skipped"]


def test_a_run_does_not_resume_on_other_media_settings_or_tasks(own, smolvlm, tmp_path):
    model = shutil.copytree(smolvlm, tmp_path / "model")
    talk = write_rows(tmp_path / "talk.jsonl", [conversation("<image>Count.", "3", image=own[0]["media"])])
    training = dict(model=model, geometry="none", batch_size=1, workers=0, out=tmp_path / "run")
    scoring = dict(model=model, benchmark="custom", max_new_tokens=1, workers=0, out=tmp_path / "eval")
    script("train_fusion", data=talk, **training)
    script("evaluate run", data=write_rows(tmp_path / "q.jsonl", own), **scoring)

    with pytest.raises(UserError, match="--data holds other content"):
        script(
            "evaluate run", data=write_rows(tmp_path / "q2.jsonl", [row | {"task": "new"} for row in own]), **scoring
        )
    Image.new("RGB", (96, 64)).save(tmp_path / own[0]["media"][0])
    with pytest.raises(UserError, match="--data holds other content"):
        script("train_fusion", data=talk, **training)
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["rms_norm_eps"] = 0.1
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="--model holds other content"):
        script("evaluate run", data=tmp_path / "q.jsonl", **scoring)


def test_edited_scene_files_that_would_mislead_are_refused(smolvlm, data, tmp_path):
    copy, (first, *rest) = shutil.copytree(data, tmp_path / "data"), rows(data / "train.jsonl")
    flags = dict(model=smolvlm, data=copy, out=tmp_path / "out")
    write_rows(copy / "counterfactuals.jsonl", [first | {"original_id": "a", "variant": "original"}])
    with pytest.raises(UserError, match="four variants"):
        script("probe counterfactual", **flags)
    for table, message in [
        ([first, rest[-1] | {"scene_id": first["scene_id"]}], "its own trajectory"),
        ([first | {"object_names": [], "object_coords": []}], "0 of the first 1 clips have three objects"),
        (rows(data / "val.jsonl"), "in both train.jsonl and val.jsonl"),
    ]:
        write_rows(copy / "train.jsonl", table)
        with pytest.raises(UserError, match=message):
            script("train_dirichlet", **flags, no_basis=True, lora_layers="2-3")


def test_a_folder_of_scenes(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    for split in ("train", "val"):
        resave(copy / f"{split}.jsonl", rows(data / f"{split}.jsonl"))
    for path in copy.rglob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert fingerprint_questions(read_questions(copy, "all")) == fingerprint_questions(read_questions(data, "all"))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("wide.jsonl", '{"a": 1}\n'.encode("utf-16"), "not UTF-8"),
        ("latin.jsonl", '{"a": "é"}\n'.encode("cp1252"), "not UTF-8"),
        ("cut.jsonl", b'{"a": 1}\n\n{"a":', r"cut.jsonl:3 is not valid JSON"),
        ("list.jsonl", b"[1]", "list.jsonl:1 must be a JSON object"),
        ("rows.csv", b"a,b", "must end in .json"),
        ("long.jsonl", b'{"a": "' + b"x" * limits.ROW_CHARACTERS + b'"}', "long.jsonl:1 is longer than the limit"),
        ("long.json", b'[{"a": "' + b"x" * limits.ROW_CHARACTERS + b'"}]', "long.json:1 is longer than the limit"),
        ("deep.jsonl", b'{"a": ' + b"[" * 32 + b"]" * 32 + b"}", "deep.jsonl:1 is nested deeper"),
        ("deeper.json", b"[" * 200_000, "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(json_files.table_rows(tmp_path / name))


def test_rows_at_the_limits_are_read(tmp_path):
    longest, deepest = {"a": "x" * (limits.ROW_CHARACTERS - 9)}, json.loads('{"a": ' + "[" * 31 + "]" * 31 + "}")
    assert json_files.read_rows(write_rows(tmp_path / "a.jsonl", [longest, deepest])) == [(1, longest), (2, deepest)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_line_is_found_again_by_its_offset(tmp_path, encoding, newline):
    path = tmp_path / "lines.txt"
    path.write_text("café\n\n椅子\nlast", encoding=encoding, newline=newline)
    found = list(json_files.lines(path, limit=4))
    assert [(line.number, line.text.strip()) for line in found] == [(1, "café"), (3, "椅子"), (4, "last")]
    for line in found:
        assert next(json_files.lines(path, offset=line.offset)).text == line.text
    with pytest.raises(UserError, match=r"lines\.txt:1 is longer than the limit of 3 "):
        list(json_files.lines(path, limit=3))


def test_too_many_pixels_or_frames_are_refused_before_any_is_decoded(tmp_path, monkeypatch):
    Image.new("1", (9000, 8900)).save(tmp_path / "huge.png")
    Image.new("1", (8000, 8000)).save(tmp_path / "large.png")
    Image.new("1", (8, 8)).save(tmp_path / "small.png")
    monkeypatch.setattr(Image.Image, "load", lambda _: pytest.fail("decoded"))
    for name, count, limit in [("huge", 1, "80,000,000"), ("large", 16, "1,000,000,000"), ("small", 1025, "1,024")]:
        with pytest.raises(UserError, match=f"the limit is {limit}"):
            Stills([tmp_path / f"{name}.png"] * count).read(range(count))
    with pytest.raises(UserError, match="after --resize crop:518"):
        Resize("crop:518", 28)([Image.new("1", (1, 5000))])


def test_an_endless_row_is_refused_under_a_cap_on_memory(tmp_path):
    with (tmp_path / "endless.jsonl").open("wb") as file:
        file.truncate(2**33)
    code = (
        "import pathlib, resource; resource.setrlimit(resource.RLIMIT_AS, (2**28, 2**28))\n"
        f"from topofuse.common import json_files; json_files.read_rows(pathlib.Path({file.name!r}))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "endless.jsonl:1 is longer than the limit" in done.stderr


def test_too_many_tokens_are_refused(smolvlm, monkeypatch):
    backbone = load(smolvlm).backbone
    monkeypatch.setattr(limits, "TOKENS", 50)
    with pytest.raises(UserError, match=r"tokens.*, and the limit is 50"):
        about_clip(backbone, noise(1), "yes " * 60)
    with pytest.raises(UserError, match=r"tokens.*, and the limit is 50"):
        ask_again(backbone, about_clip(backbone, [], ""), "yes " * 60)


@pytest.mark.parametrize("name", ["render_scenes", "probe", "train_dirichlet", "train_fusion", "evaluate"])
@pytest.mark.slow
def test_help_and_a_wrong_flag_import_nothing_slow(name):
    for flag, code in (("--help", 0), ("--seed=-1", 2)):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", ROOT / f"{name}.py", flag], capture_output=True, text=True
        )
        imports = {line.split("|")[-1].strip() for line in done.stderr.splitlines() if line.startswith("import time")}
        assert done.returncode == code and not imports & {"torch", "transformers", "matplotlib", "scipy"}
        assert len([line for line in done.stderr.splitlines() if not line.startswith("import time")]) == bool(code)


def test_a_name_stays_text_in_every_page_and_table(tmp_path):
    name = r"=1+1 <script>x</script> $\bad{$ a|b 50%_&"
    table = [["run", "score"], [name, 1.0]]
    pages.page(tmp_path / "index.html", name, {name: [name, table]})
    assert "<script>" not in (page := (tmp_path / "index.html").read_text()) and page.count("&lt;script&gt;") == 5
    assert r"\$\textbackslash{}bad\{\$ a\textbar{}b 50\%\_\&" in tables.latex(table)
    assert r"\<script\>" in tables.markdown(table) and r"a\|b" in tables.markdown(table)
    tables.write_csv(tmp_path / "table.csv", table)
    assert list(csv.reader((tmp_path / "table.csv").read_text().splitlines()))[1] == [f"'{name}", "1.0"]

    figure = dict.fromkeys(("value", "low", "high", "two_se"), 1.0)
    summary = {arm: {name: figure | {"difference": figure}} for arm in ("base", name)}
    comparison(tmp_path, "custom", summary, {arm: {} for arm in summary})  # as maths, \bad would raise
    plots.contact_sheet([(name, noise(1))], 4, tmp_path / "sheet.png")
