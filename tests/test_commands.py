"""Every command that the README, the docs, the scripts' help and the recipes give is one that its script accepts."""

import ast
import importlib
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

import tiny
from helpers import ROOT
from topofuse.benchmarks import BENCHMARKS

SCRIPTS = [path.stem for path in ROOT.glob("*.py")]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STAGES = {
    "demo.sh": [""],
    "rooms.sh": ["captures/scans.jsonl"],
    "marks.sh": ["captures/scans.jsonl out/marks blink/relative_depth.jsonl"],
    "warm_up.sh": [""],
    "pointing.sh": [""],
    "study.sh": ["", "tune", "causal"],
    "spatialstack.sh": ["download", "check", "released", "train", "score", "table"],
    "topology.sh": ["download", "render", "probe", "sweep", "train", "score", "table"],
}


def check(words):
    while re.match(r"[A-Z_]+=", words[0]):
        words = words[1:]
    program, *rest = words
    if program == "make":
        assert f"\n{rest[0]}:" in (ROOT / "Makefile").read_text()
    elif rest[:2] == ["recipes/spatialstack.sh", "train"]:  # it hands its flags on
        importlib.import_module("train_fusion").parse_args(["--data=mix.json", "--out=run", *rest[2:]])
    elif program in ("bash", "sbatch"):
        assert (ROOT / rest[0]).is_file()
        assert program == "sbatch" or " ".join(rest[1:]) in STAGES[Path(rest[0]).name]
    elif rest[:2] == ["-m", "bench.run"]:
        importlib.import_module("bench.run").parse_args(rest[2:])
    elif rest[:2] == ["-m", "bench.importing"]:
        importlib.import_module("bench.importing").parse_args(rest[2:])
    elif rest[:1] == ["-m"] and rest[1].startswith("bench."):
        assert not rest[2:] and importlib.import_module(rest[1]).main
    elif rest[:1] == ["-c"]:
        ast.parse(rest[1])
    elif rest[:2] == ["-m", "pytest"]:
        assert rest[2] == "-k" and rest[3] in tiny.FAMILIES
    elif program == "python" and rest[0].startswith("my_"):  # test_docs.py writes these, and runs the command
        assert rest[0] in (ROOT / "docs/changing.md").read_text(encoding="utf-8")
    elif program in ("python", "torchrun"):
        index, path = next((index, ROOT / word) for index, word in enumerate(rest) if word.endswith(".py"))
        assert path.is_file()
        if path.stem in SCRIPTS:
            importlib.import_module(path.stem).parse_args(rest[index + 1 :])
    elif program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert set(rest[1].strip(".[]").split(",")) <= extras.keys()
    else:
        assert program in ("cd", "cp", "source", "hf", "lmms-eval", "tensorboard", "transformers")


def commands_in(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".py":
        lines = re.findall(r"^    ((?:python|torchrun) .*)", text.replace("\\\\\n", ""), re.MULTILINE)
    else:
        lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


@pytest.mark.parametrize(
    "path",
    [page for page in PAGES if "```sh" in page.read_text("utf-8")] + sorted(ROOT.glob("*.py")),
    ids=lambda path: path.name,
)
def test_the_commands_that_are_shown(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("my_gate", "my_router", "my_encoder"):  # test_docs.py writes the real ones
        (tmp_path / f"{name}.py").touch()
    monkeypatch.setitem(BENCHMARKS, "mine", BENCHMARKS["custom"])
    (tmp_path / "my_benchmark.py").touch()
    shown = commands_in(path)
    assert shown
    for words in shown:
        check(words)


@pytest.mark.parametrize(
    "recipe, stage", [(name, stage) for name, stages in STAGES.items() for stage in stages if stage != "download"]
)
def test_the_commands_that_a_recipe_runs(recipe, stage, tmp_path):
    for program in ("python", "torchrun", "tail"):  # each only writes down how it was called, in a file of its own
        (tmp_path / program).write_text(f'#!/bin/sh\n(printf "%s\\t" {program} "$@"; echo) >> {tmp_path}/calls-$$\n')
        (tmp_path / program).chmod(0o755)
    (tmp_path / "blink").mkdir()
    (tmp_path / "blink/relative_depth.jsonl").touch()
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LAMBDA": "3", "RESULTS": str(tmp_path)}
    subprocess.run(["bash", ROOT / "recipes" / recipe, *stage.split()], cwd=tmp_path, env=variables, check=True)
    lines = [line for path in tmp_path.glob("calls-*") for line in path.read_text().splitlines()]
    calls = {line for line in lines if not line.startswith("tail")}
    assert calls
    for line in calls:
        check(line.split("\t")[:-1])


def test_no_recipe_is_left_out():
    assert {path.name for path in ROOT.glob("recipes/*.sh")} == {*STAGES, "common.sh", "stages.sh", "slurm_rank.sh"}
    subprocess.run(["bash", "-n", ROOT / "recipes/spatialstack.slurm"], check=True)
