"""Tables as people have them: the same content in any form is the same question, and no column is dropped unseen."""

import base64
import csv
import datetime
import io
import json
from dataclasses import replace
from fractions import Fraction
from functools import partial

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import conversation, log, noise, rows, script, write_rows, write_video
from topofuse import benchmarks
from topofuse.benchmarks.custom import BENCHMARK, read_custom
from topofuse.benchmarks.prompts import CHOOSE, ONE_WORD
from topofuse.common import fields
from topofuse.common.errors import UserError
from topofuse.data import conversations
from topofuse.data.conversations import Example, FrameSampling, Part
from topofuse.scans.layouts import plain
from topofuse.scans.scan import fingerprint


@pytest.fixture
def root(tmp_path):
    for name, image in zip("ab", noise(2), strict=True):
        image.save(tmp_path / f"{name}.png")
    return tmp_path


def write(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=2)
        return path
    if path.suffix == ".jsonl":
        return write_rows(path, records)
    if path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
        return path
    table = [list(records[0]), *(list(record.values()) for record in records)]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for cells in [["Kitchen questions"], [], *table]:
            book.active.append(cells)
        book.save(path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(table)
    return path


def items(path, *columns):
    reader = partial(read_custom, columns=fields.parse_columns(columns))
    return benchmarks.read(replace(BENCHMARK, read=reader), path, "test")


def from_text(root, text, *columns):
    (root / "q.csv").write_text(text, encoding="utf-8")
    return items(root / "q.csv", *columns)


def examples(path, *columns):
    found = conversations.read([Part(path, path.parent, Fraction(1))], 0, columns=fields.parse_columns(columns))
    return [Example(row, FrameSampling(None)) for row in found]


def pixels(images):
    return [image.tobytes() for image in images]


# --- What Excel saves ---

QUESTION = "Where\N{RIGHT SINGLE QUOTATION MARK}s the café table?"


@pytest.mark.parametrize(
    "suffix, encoding, delimiter, above",
    [(".csv", "cp1252", ",", ""), (".txt", "utf-16", "\t", ""), (".csv", "utf-8", ";", "sep=;\r\n"),
     (".csv", "utf-8-sig", ",", "Kitchen questions,May 2026,\r\n,,\r\n"), (".csv", "utf-8", ";", "Hall, and stairs\n")],
)  # fmt: skip
def test_what_excel_saves_is_read(root, suffix, encoding, delimiter, above):
    text = above + f"Image,Question,Answer\r\na.png,{QUESTION},left\r\n".replace(",", delimiter)
    (root / f"q{suffix}").write_bytes(text.encode(encoding))
    plain = write(root / "q.jsonl", [dict(image="a.png", question=QUESTION, answer="left")])
    assert items(root / f"q{suffix}") == items(plain)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_every_format_gives_the_same_questions_and_conversations(root, suffix, capsys):
    records = [
        dict(id=7, image="a.png", image_2="b.png", hint="At the door.", question=QUESTION, A="x", B="y", answer="y")
    ]
    paths = write(root / "q.jsonl", records), write(root / f"q{suffix}", records)
    (ours,), (theirs,) = map(items, paths)
    assert ours == theirs
    assert (ours.id, ours.answer, len(ours.media.files)) == ("7", "B", 2)
    assert ours.prompt == f"At the door.\n{QUESTION}\nOptions:\nA. x\nB. y\n{CHOOSE}"
    for path in paths:
        assert examples(path)[0].turns == [("<image><image>" + ours.prompt, "B")]
    assert not capsys.readouterr().err


# --- Images inside ---


def test_images_inside_a_table_are_those_of_their_files(root):
    listed = [["a.png"], ["b.png", "a.png"], ["b.png"], ["a.png"]]

    def table(name, cell):
        records = [dict(index=n, image=cell(names), question="Q?", answer="x") for n, names in enumerate(listed)]
        if name.endswith(".tsv"):
            records[3]["image"] = 0  # VLMEvalKit's way to repeat an image
        return write(root / name, records)

    def in_base64(names):
        encoded = [base64.b64encode((root / name).read_bytes()).decode() for name in names]
        return encoded if len(encoded) > 1 else encoded[0]

    files = table("q.jsonl", list)
    hub = table("q.parquet", lambda names: [dict(bytes=(root / name).read_bytes(), path=None) for name in names])
    for path in (hub, table("q.tsv", in_base64)):
        found = items(path)
        assert found[0].media == found[3].media != found[2].media
        for ours, theirs, example in zip(found, items(files), examples(path), strict=True):
            assert pixels(ours.media.load(None)) == pixels(theirs.media.load(None)) == pixels(example.images())
            assert ours.media.digest() == theirs.media.digest()
    assert len(examples(hub)[1].row.content) < 300  # the images stay in the file


def test_a_cell_may_hold_a_photo_but_not_as_much_text(root):
    photo = io.BytesIO()
    noise(1, size=(520, 520))[0].save(photo, "PNG")
    record = dict(image=base64.b64encode(photo.getvalue()).decode(), question="Q?", answer="x")
    assert items(write(root / "q.tsv", [record]))[0].media.load(None)[0].size == (520, 520)
    with pytest.raises(UserError, match="the limit is 1,000,000"):
        items(write(root / "q.tsv", [record | {"question": "x" * 1_000_001}]))


# --- Columns ---


def test_numbered_options_are_asked_and_their_numbers_scored(root):
    header = "video,qid,question,answer,a0,a1,a2,a3,a4\n"
    found = from_text(root, header + "".join(f"v.mp4,1,How many?,{n},one,two,red,pen,cup\n" for n in (4, 2, 3)))
    assert [(item.id, item.answer) for item in found] == [("1", "E"), ("2", "C"), ("3", "D")]
    assert [BENCHMARK.score(item, "cup")[0] for item in found] == [1, 0, 0]

    def listed(*answers):
        return write(root / "q.jsonl", [dict(question="Q?", choices=["x", "y", "z"], answer=n) for n in answers])

    assert [item.answer for item in items(listed(0, 2)) + items(listed(1, 3))] == ["A", "C", "A", "C"]
    for unclear in ((1, 2), (0, 3)):
        with pytest.raises(UserError, match="answer_from_0"):
            items(listed(*unclear))
    assert [item.answer for item in items(listed(1, 2), "answer_from_0=answer")] == ["B", "C"]


def test_a_files_own_context_ids_tasks_and_answers_are_read_and_the_rest_is_named(root, capsys):
    record = dict(situation="I stand.", question="What?", answers=["sofa", "couch"], category="what", group="Hall")
    found, _ = items(write(root / "q.jsonl", [record | dict(qid=n, mood="calm") for n in (41, 42)]))
    assert (found.id, found.task, found.place, found.also_right) == ("41", "what", "hall", ("couch",))
    assert found.prompt == f"I stand.\nWhat?\n{ONE_WORD}"
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'mood' is not read" in warning and "--columns" in warning


def test_columns_gives_any_column_to_any_field(root, capsys):
    text = "Title\nFoto,Die Frage,opa,opb,Lösung,thumb\na.png,Where?,left,right,b,b.png\n"
    columns = ("images=foto", "question=Die Frage", "options=opa,opb", "answer=Lösung", "ignore=thumb")
    (found,) = from_text(root, text, *columns)
    assert (found.options, found.answer, len(found.media.files)) == (("left", "right"), "B", 1)
    assert examples(root / "q.csv", *columns)[0].turns == [("<image>" + found.prompt, "B")]
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match="no row has that column"):
        from_text(root, text, *columns, "task=kind")
    with pytest.raises(UserError, match="the fields are"):
        fields.parse_columns(["colour=x"])


@pytest.mark.parametrize(
    "text, cause",
    [
        ("question;answer\nHow wide?;1,125", "decimals or thousands"),
        ("question;answer\nHow long?;1.250", "decimals or thousands"),
        ("question,answer\nHow many?,#N/A", "missing value"),
        ("question,answer\nOffset?,#NAME?", "missing value"),
        ('question,options,answer\nOpen?,"yes, it is / no, it is not",B', "which commas"),
        ("question;options;answer\nHow far?;1,5 m,2,5 m;B", "which commas"),
        ("question,opa,opb,answer\nWhere?,left,right,b", "options=opa,opb"),
        ("question,ans1,ans2,answer\nWhere?,left,right,2", "options=ans1,ans2"),
        ("image,after,question,answer\na.png,b.png,Moved?,yes", "further media file"),
        ("image,question,answer\na.png,Is <image> like <image> here?,yes", "2 <image> marks for 1 images"),
        ("image,frage,answer\na.png,Where?,left", "among image, frage, answer"),
    ],
)
def test_what_would_change_the_meaning_is_refused(root, text, cause):
    with pytest.raises(UserError, match=rf"q\.csv:2: .*{cause}"):
        from_text(root, text)


def test_options_keep_their_decimal_commas(root):
    (found,) = from_text(root, "question;options;answer\nHow far?;1,5 m, 2,5 m, 3,5 m;B")
    assert found.options == ("1,5 m", "2,5 m", "3,5 m")


def test_a_question_about_a_stretch_sees_its_frames(root):
    write_video(root / "v.mp4", 30)
    early, late = from_text(root, "video,start,end,question,answer\nv.mp4,0,2,Q?,x\nv.mp4,4,6,Q?,x")
    assert [round(frame.getpixel((0, 0))[0] / 8) for frame in late.media.load(4)] == [12, 13, 15, 17]
    assert early.media.digest() != late.media.digest()


def test_a_scan_names_the_keys_and_series_that_it_leaves_out(root):
    (root / "depth").mkdir()
    (root / "depth/a.npy").touch()
    frame = dict(image="a.png", intrinsics=[[50, 0, 48], [0, 50, 32], [0, 0, 1]], camera_to_world=None)

    def warnings(**keys):
        (source,) = plain.find(write(root / "scans.jsonl", [dict(id="s", frames=[frame]) | keys]))
        return " ".join(plain.read(source).notes)

    said = warnings(room="kitchen", depth_scale=5000, objects=[dict(name="bed", rotation=1.57)])
    assert all(name in said for name in ("'room'", "'depth_scale'", "'rotation'", "depth/ is not used"))
    assert not warnings(frames=[frame | dict(depth="depth/a.npy")], note="mine")


def test_a_row_of_words_that_name_fields_is_not_the_header(root):
    (item,) = from_text(root, "media,question,A,B,C,D,answer\na.png,What is it?,image,video,clip,type,B\n")
    assert item.options == ("image", "video", "clip", "type")


@pytest.mark.parametrize("suffix", [".json", ".parquet", ".csv"])
def test_scans_are_the_same_in_any_table(root, suffix):
    pose = [[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 1.5], [0, 0, 0, 1]]
    frame = dict(image="a.png", intrinsics=[[50, 0, 48], [0, 50, 32], [0, 0, 1]], camera_to_world=pose)
    bed = dict(name="bed", centre=[0, 4, 0.5], size=[2, 1, 0.5])
    scans = [dict(id=name, frames=[frame], objects=[bed], complete=False, depth_unit=0.01) for name in ("s", "t")]

    def found(path):
        read = [plain.read(source) for source in plain.find(write(path, scans))]
        return [
            (scan.id, scan.complete, scan.depth_unit, scan.notes, fingerprint(scan, [scan.frames])) for scan in read
        ]

    assert found(root / f"scans{suffix}") == found(root / "scans.jsonl")


# --- The scripts ---


def test_score_needs_no_media_and_leaves_out_a_question_with_no_answer(root, capsys):
    data = write(root / "q.csv", [dict(Q="How many?", answer=2), dict(Q="Why?", answer="")])
    given = write(root / "given.jsonl", [dict(id=n, prediction="2") for n in (1, 2)])
    out = script(
        "evaluate score", benchmark="custom", data=data, columns="question=Q", predictions=given, out=root / "o"
    )
    assert [row["score"] for row in rows(out / "predictions.jsonl")] == [1, None]
    results = json.loads((out / "results.json").read_text())
    assert (results["overall"], results["count"], results["partial"]) == (100, 1, False)
    assert "1 questions have no answer" in capsys.readouterr().out


@pytest.mark.slow
def test_marks_no_answers_and_no_media_in_a_run(root, smolvlm):
    def run(name, records, **flags):
        flags |= dict(model=smolvlm, benchmark="custom", max_new_tokens=4, workers=0)
        out = script("evaluate run", data=write(root / f"{name}.jsonl", records), out=root / name, **flags)
        return [(row["prediction"], row["visual_tokens"]) for row in rows(out / "predictions.jsonl")]

    texts = ["Before: <image> After: <image> What moved?", "Is <image> like <image>?", "What moved?"]
    marked = [dict(images=["a.png", "b.png"], question=text) for text in texts]
    found = run("marked", marked, resize="native")
    assert found == run("alone", marked, resize="native", no_prefix_reuse=True)
    assert len({tokens for _, tokens in found}) == 1 and (root / "marked/index.html").is_file()
    assert len(run("tiled", marked)) == len(run("unseen", marked, blind=True)) == 3

    without_media = [dict(question="How many?", answer=2)]
    assert len(run("blind", without_media, blind=True)) == 1
    with pytest.raises(UserError, match="ask with --blind"):
        run("sighted", without_media)


@pytest.mark.slow
def test_a_parquet_file_with_its_own_columns_trains_as_a_conversation_does_and_resumes(root, smolvlm):
    flags = dict(model=smolvlm, geometry="none", steps=1, batch_size=1, workers=0)
    talk = write(root / "talk.jsonl", [conversation("<image>What?", "A bench.", image="a.png")])
    hub = write(root / "hub.parquet", [dict(photo=(root / "a.png").read_bytes(), Q="What?", answer="A bench.")])
    plain = script("train_fusion", data=talk, out=root / "plain", **flags)
    ours = script("train_fusion", data=hub, columns=["images=photo", "question=Q"], out=root / "hub", **flags)
    assert log(ours)[0]["loss"] == log(plain)[0]["loss"]
    script("train_fusion", out=ours)


def test_valid_utf_8_is_never_taken_for_another_encoding(root):
    (item,) = from_text(root, "image,question,answer\na.png,£5 or €5?,left\n")
    assert item.prompt.startswith("£5 or €5?")


def test_a_guessed_code_page_is_named(root, capsys):
    (root / "q.csv").write_bytes("image,question,answer\na.png,Gdzie jest krzesło?,left\n".encode("cp1250"))
    items(root / "q.csv")
    assert "krzes³o" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("option1", "option2", "option3"), ("a0", "a1", "a2"), ("A", "B", "C")])
@pytest.mark.parametrize("first", [0, 1])
def test_training_counts_options_from_where_the_whole_file_does(root, names, first):
    texts = [("x", "y", "z"), ("3", "4", str(first + 1)), ("x", "y", "z")]
    records = [
        {"image": "a.png", "question": "Which?", **dict(zip(names, offered, strict=True)), "answer": first + index}
        for index, offered in enumerate(texts)
    ]
    path = write(root / "q.csv", records)
    assert [item.answer for item in items(path)] == ["A", "B", "C"]
    assert [example.turns[0][1] for example in examples(path)] == ["A", "B", "C"]


def test_a_workbooks_times_and_dates_are_read_as_they_were_typed(root):
    book = openpyxl.Workbook()
    book.active.append(["video", "question", "answer", "start", "end"])
    book.active.append(["v.mp4", "When?", datetime.date(2024, 3, 1), datetime.time(1, 15), datetime.time(0, 2, 5)])
    book.active["D2"].number_format = "h:mm"
    book.save(root / "q.xlsx")
    (item,) = items(root / "q.xlsx")
    assert (item.answer, item.media.span) == ("2024-03-01", (75, 125))


@pytest.mark.parametrize(
    "other", [{"context": {"room": "hall"}}, {"start": "door", "end": "sofa"}, {"start": [1, 2], "end": [3, 4]}]
)
def test_a_fields_name_on_another_kind_of_value_is_only_named(root, other, capsys):
    (item,) = items(write(root / "q.jsonl", [{"video": "v.mp4", "question": "Which way?", "answer": "left"} | other]))
    assert (item.prompt, item.media.span) == (f"Which way?\n{ONE_WORD}", None)
    assert repr(next(iter(other))) in capsys.readouterr().err
