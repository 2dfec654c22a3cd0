"""Every command that the README, the docs, the scripts' help and the recipes give is one that its script accepts."""

import importlib
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from helpers import ROOT

SCRIPTS = [path.stem for path in ROOT.glob("*.py")]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STAGES = {
    "demo.sh": [""],
    "study.sh": ["", "tune"],
    "spatialstack.sh": ["download", "check", "train", "score", "table"],
    "topology.sh": ["download", "render", "probe", "sweep", "train", "score", "table"],
}


def check(words):
    while re.match(r"[A-Z_]+=", words[0]):
        words = words[1:]
    program, *rest = words
    if program == "make":
        assert f"\n{rest[0]}:" in (ROOT / "Makefile").read_text()
    elif program in ("bash", "sbatch"):
        assert (ROOT / rest[0]).is_file()
        assert program == "sbatch" or " ".join(rest[1:]) in STAGES[Path(rest[0]).name]
    elif rest[:2] == ["-m", "bench.run"]:
        importlib.import_module("bench.run").parse_args(rest[2:])
    elif program in ("python", "torchrun"):
        index, path = next((index, ROOT / word) for index, word in enumerate(rest) if word.endswith(".py"))
        name = {"my_loss": "train_dirichlet"}.get(path.stem, path.stem)  # the copy that the docs have you make
        assert name in SCRIPTS or path.is_file()
        if name in SCRIPTS:
            importlib.import_module(name).parse_args(rest[index + 1 :])
    else:
        assert program in ("cp", "source", "hf")


@pytest.mark.parametrize("path", [*PAGES, *sorted(ROOT.glob("*.py"))], ids=lambda path: path.name)
def test_the_commands_that_are_shown(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".py":
        lines = re.findall(r"^    ((?:python|torchrun) .*)", text.replace("\\\\\n", ""), re.MULTILINE)
        assert lines
    else:
        lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").splitlines()
    for words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        check(words)


@pytest.mark.parametrize(
    "recipe, stage", [(name, stage) for name, stages in STAGES.items() for stage in stages if stage != "download"]
)
def test_the_commands_that_a_recipe_runs(recipe, stage, tmp_path):
    for program in ("python", "torchrun", "tail"):  # each only writes down how it was called
        (tmp_path / program).write_text(f'#!/bin/sh\n(printf "%s\\t" {program} "$@"; echo) >> {tmp_path}/calls\n')
        (tmp_path / program).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LAMBDA": "3", "RESULTS": str(tmp_path)}
    subprocess.run(["bash", ROOT / "recipes" / recipe, *stage.split()], cwd=tmp_path, env=variables, check=True)
    calls = {line for line in (tmp_path / "calls").read_text().splitlines() if not line.startswith("tail")}
    assert calls
    for line in calls:
        check(line.split("\t")[:-1])


def test_no_recipe_is_left_out():
    assert {path.name for path in ROOT.glob("recipes/*.sh")} == STAGES.keys()
    subprocess.run(["bash", "-n", ROOT / "recipes/spatialstack.slurm"], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
