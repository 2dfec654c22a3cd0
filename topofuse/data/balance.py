"""Picks the questions of a split from each clip's candidates, so that no kind and no answer takes over.

A clip often cannot offer every answer: few rooms have something behind each object. So the clips are taken in turn,
and each makes up for what the earlier ones lacked.
"""

from collections import Counter
from functools import partial

from topofuse.common.json_files import Json

LEAD = 2  # Within a kind, no option is the right one more than this many times more often than another.
NO_QUESTION = {"question": None, "answer": None, "kind": None}


class Balance:
    """The tallies of one split."""

    def __init__(self) -> None:
        self.kinds: Counter[str] = Counter()
        self.places: Counter[tuple[str, int]] = Counter()  # by kind, and by the right option's place in the list
        self.answers: Counter[tuple[str, str]] = Counter()  # by kind, and by the answer's text

    def rows(self, clip: Json, candidates: list[Json], most: int) -> list[Json]:
        """The rows of one clip, each with the fields of `clip`. A clip with no question still gets one."""
        rows = []
        for number, question in enumerate(self._pick(candidates, most) or [NO_QUESTION]):
            fields = {key: value for key, value in question.items() if key != "about"}
            rows.append({"id": f"{clip['scene_id']}_t{clip['trajectory']}_q{number}"} | fields | clip)
        return rows

    def _pick(self, candidates: list[Json], most: int) -> list[Json]:
        picked: list[Json] = []
        while len(picked) < most:
            allowed = [question for question in candidates if self._lead(question) < LEAD]
            if not allowed:
                break
            kinds_here = Counter(question["kind"] for question in picked)
            best = min(allowed, key=partial(self._commonness, kinds_here))
            picked.append(best)
            self._count(best)
            candidates = [question for question in candidates if _topic(question) != _topic(best)]
        return picked

    def _lead(self, question: Json) -> int:
        """How much more often its right option has been right than the rarest one. A number has no options."""
        if "options" not in question:
            return 0
        tallies = [self.places[question["kind"], place] for place in range(len(question["options"]))]
        return tallies[question["options"].index(question["answer"])] - min(tallies)

    def _commonness(self, kinds_here: Counter[str], question: Json) -> tuple[int, int, int, int]:
        """Kinds that this clip lacks come first, then those that the split lacks, then the rarest answers."""
        kind = question["kind"]
        return kinds_here[kind], self.kinds[kind], self._lead(question), self.answers[kind, question["answer"]]

    def _count(self, question: Json) -> None:
        kind = question["kind"]
        self.kinds[kind] += 1
        self.answers[kind, question["answer"]] += 1
        if "options" in question:
            self.places[kind, question["options"].index(question["answer"])] += 1


def _topic(question: Json) -> tuple[str, str]:
    return question["kind"], question["about"]
