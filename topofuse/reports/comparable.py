"""Whether evaluation runs can be compared: the same questions and scorer, about the same pictures."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json

ADVICE = {"scorer": "; the command of the older run scores its stored replies anew"}


def check_results(arms: Mapping[str, Sequence[Path]], results: Mapping[Path, Json]) -> None:
    """The runs must have answered the same questions, and an arm's by the same protocol."""
    first_folder, first = next(iter(results.items()))
    for folder, result in results.items():
        for key in ("scorer", "items", "prompts"):
            if key not in result or result[key] != first[key]:
                problem = f"{folder} and {first_folder} differ in their {key}, so their scores cannot be compared"
                raise UserError(problem + ADVICE.get(key, ""))
    for name, seeds in arms.items():
        if any(results[folder]["protocol"] != results[seeds[0]]["protocol"] for folder in seeds):
            raise UserError(f"the runs of {name} differ in their protocol, so they are not seeds of one arm")
        sources = [str(results[folder].get("inputs")) for folder in seeds]
        if len(set(sources)) < len(seeds):
            warn(f"some runs of {name} are of one and the same model, so its ± understates the spread over seeds")


def _same_media(one: Json, other: Json) -> bool:
    """By content where both rows give that of as many frames, and else by the files' names and sizes."""
    if len({row["depth_digest"] for row in (one, other) if "depth_digest" in row}) > 1:
        return False
    digests = [row["media_digest"] for row in (one, other) if "media_digest" in row]
    if len(digests) == 2 and len({digest.partition("/")[2] for digest in digests}) == 1:
        return digests[0] == digests[1]
    return "media" not in one or "media" not in other or one["media"] == other["media"]


def check_pictures(results: Mapping[Path, Json], rows: Mapping[Path, Mapping[str, Json]]) -> None:
    """`rows` has each run's predictions by id. A blind run saw no pictures, so it goes with any."""
    sighted = [folder for folder, result in results.items() if result["protocol"].get("control") != "blind"]
    for one, other in combinations(sighted, 2):
        differing = [name for name, row in rows[one].items() if not _same_media(row, rows[other][name])]
        if differing:
            problem = f"{other} and {one} differ in their media, at {len(differing)} items such as {differing[0]}"
            raise UserError(f"{problem}. Run the command of each again, and it answers anew where the pictures changed")
