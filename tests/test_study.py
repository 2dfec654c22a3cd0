"""The study's table follows from its result files, and the docs show the committed ones."""

import json
import shutil

import numpy as np
import pytest

from helpers import ROOT, script
from recipes import study_results
from topofuse.common.errors import UserError


def write(folder, name, right, **more):
    tally = np.stack([100 * np.array(right), np.full(len(right), 4)], 1).tolist()
    result = {"format": 1, "questions": 4 * len(right), "layers": [1], "training": {}}
    result["tallies"] = {"accuracy": tally, **more}
    (folder / f"{name}.json").write_text(json.dumps(result))


def table_of(folder):
    return study_results.markdown(folder).replace("\\", "")


def test_differences_pair_scenes_and_seeds(tmp_path):
    for seed, right in enumerate([[0, 1, 2, 3], [1, 1, 3, 3]]):
        write(tmp_path, f"plain-{seed}", right)
        write(tmp_path, f"depth-{seed}", np.add(right, 1))  # one more of four, in every scene and seed
    write(tmp_path, "depth-read-out-1", [1, 1, 3, 3])  # it meets only the plain run of its own seed
    table = table_of(tmp_path)
    assert "| plain LoRA | 2 | 43.8 ± 12.5 |" in table
    assert "| fusion, true depth - plain LoRA | +25.0 [+25.0, +25.0] ± 0.0 |" in table
    assert "| true depth and read-out - plain LoRA | +0.0 [+0.0, +0.0] |" in table
    write(tmp_path, "both-0", [1, 1])
    with pytest.raises(UserError, match="one set of questions"):
        table_of(tmp_path)


def test_few_rooms_give_a_wide_interval_within_what_is_possible(tmp_path):
    write(tmp_path, "plain-0", [1] * 50, rooms=[[100, 2], [100, 2]])
    write(tmp_path, "read-out-0", [1] * 50, rooms=[[200, 2], [0, 2]])
    assert "| +0.0 [-100.0, +100.0] |" in table_of(tmp_path)  # as wide as 2 rooms make it, not 50 scenes


def test_arms_that_trained_for_other_lengths_are_not_compared(tmp_path):
    for arm, steps in {"plain": 400, "depth": 360}.items():
        write(tmp_path, f"{arm}-0", [1, 2])
        path = tmp_path / f"{arm}-0.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"training": dict(steps=steps, lr=1, batch_size=8)}))
    with pytest.raises(UserError, match="the same steps"):
        table_of(tmp_path)


def test_real_rooms_have_their_own_scenes_and_may_be_missing(tmp_path):
    write(tmp_path, "plain-0", [1, 1, 1, 1], rooms=[[100, 2]] * 3)
    write(tmp_path, "plain-1", [1, 1, 1, 1])
    write(tmp_path, "read-out-0", [1, 1, 1, 1], rooms=[[200, 2]] * 3)
    assert "| read-out - plain LoRA | +0.0 [+0.0, +0.0] | +50.0 [+50.0, +50.0] |" in table_of(tmp_path)
    write(tmp_path, "depth-0", [1, 1, 1, 1], rooms=[[200, 2]] * 5)
    with pytest.raises(UserError, match="one set of real rooms"):
        table_of(tmp_path)


def test_the_files_of_release_0_3_give_the_figures_that_it_gave(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/study-0.3.zip", tmp_path)
    table = table_of(tmp_path)
    assert "- plain LoRA | +2.1 [+0.3, +3.8] ± 1.0 | +1.2 [-1.1, +3.3] ± 0.9 | +3.0 [+0.0, +5.7] ± 1.3 |" in table
    assert "| plain LoRA | 3 | 0.939 ± 0.001 | 0.244 ± 0.004 | 2.60 ± 0.00 | 0.693 ± 0.002 |" in table


def test_a_result_file_keeps_the_scripts_figures(smolvlm, data, probed, tmp_path):
    shutil.copytree(data, tmp_path / "test")
    script("evaluate run", model=smolvlm, data=data, benchmark="synspat", split="all", workers=0, out=tmp_path / "eval")
    study_results.measure_map(tmp_path, smolvlm, [2], probed, tmp_path)
    study_results.record(tmp_path, smolvlm, [2], tmp_path / "results/plain-0.json")
    found = study_results.read(tmp_path / "results")[0]["plain"][0]
    assert found["accuracy"][0] == pytest.approx(json.loads((tmp_path / "eval/results.json").read_text())["overall"])

    # The probe scores its validation scenes with the basis that it stores, as the study does all scenes.
    report = json.loads((probed / "report.json").read_text())
    held_out = [split == "val" for _, split in sorted(report["scene_splits"].items())]
    stored = json.loads((tmp_path / "results/plain-0.json").read_text())["tallies"]
    for name in ("ratio", "image_ratio"):
        total, count = np.array(stored[name])[held_out].sum(0)
        assert total / count == pytest.approx(report["metrics"]["val"]["spatial"][name][2]["value"], abs=1e-3)


def test_the_docs_show_the_committed_results():
    folder = ROOT / "docs/study/SmolVLM-256M-Instruct"
    assert study_results.markdown(folder) == (folder / "table.md").read_text(encoding="utf-8")
    answers = study_results.markdown(folder, (study_results.ANSWERS,))
    assert answers in (ROOT / "docs/study.md").read_text(encoding="utf-8")
