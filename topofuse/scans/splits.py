"""Which scans show one place, which split each place is in, and what an import remembers of both.

A folder's splits.json has an entry for every scan that it has ever held, so that a place that a run may have trained on
is never drawn for val.jsonl later.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from topofuse.common import files
from topofuse.common.json_files import Json

RESCAN = re.compile(r"(scene\d{4})_\d\d", re.IGNORECASE)  # ScanNet's room, and then the number of the rescan


@dataclass(frozen=True)
class Entry:
    """What decides the split of one scan."""

    group: str  # as the scan gives it
    frames: Sequence[str] = ()  # a digest of each image of its clips
    asked: str | None = None  # the split that it asks for
    split: str | None = None  # the one that it got
    as_found: bool = False  # An earlier release split it, by its group alone. Its rows stay as they are.


@dataclass
class Division:
    entries: dict[str, Entry]  # to remember, by scan id
    places: dict[str, str] = field(default_factory=dict)  # the name of its place, for each scan that gets rows
    refused: dict[str, str] = field(default_factory=dict)  # why the others get none
    outdated: list[str] = field(default_factory=list)  # scans that are left in a split that they would not get today


def _marks(scan_id: str, entry: Entry) -> list[str]:
    """Scans that share any of these show one place."""
    rooms = [match[1] for name in (scan_id, entry.group) if (match := RESCAN.fullmatch(name))]
    return [*(f"group {name.casefold()}" for name in (entry.group, *rooms)), *entry.frames]


def same_place(entries: Mapping[str, Entry]) -> list[list[str]]:
    """The ids of each place's scans, in the order given."""
    leader = {scan_id: scan_id for scan_id in entries}

    def leader_of(scan_id: str) -> str:
        while leader[scan_id] != scan_id:
            leader[scan_id] = leader[leader[scan_id]]
            scan_id = leader[scan_id]
        return scan_id

    first_with: dict[str, str] = {}
    for scan_id, entry in entries.items():
        for mark in _marks(scan_id, entry):
            other = first_with.setdefault(mark, scan_id)
            leader[leader_of(scan_id)] = leader_of(other)

    places = defaultdict(list)
    for scan_id in entries:
        places[leader_of(scan_id)].append(scan_id)
    return list(places.values())


def validation_places(
    places: Collection[str], held_out: Collection[str], share: float, seed: int, trained: Collection[str] = ()
) -> set[str]:
    """The `held_out` places, and as many others, drawn by the seed, as bring them up to `share` of all places.

    None of the `trained` ones is drawn. Otherwise, with a share above 0, two or more places leave neither split empty,
    unless all of them are held out.
    """
    wanted = 0
    if share > 0:
        wanted = max(round(share * len(places)), 1)
        wanted = min(wanted, len(places) - 1)
    others = sorted(set(places) - set(held_out) - set(trained), key=lambda place: files.digest(seed, place))
    missing = max(wanted - len(held_out), 0)
    return {*held_out, *others[:missing]}


def divide(scans: Mapping[str, Entry], earlier: Mapping[str, Entry], share: float, seed: int) -> Division:
    """Give each scan its place and split, given what the folder remembers."""
    # Scans that are skipped now still tie their places to a split.
    entries = dict(scans) | {scan_id: entry for scan_id, entry in earlier.items() if scan_id not in scans}
    edited = set()  # the scans that now ask for another split than they did
    for scan_id in scans.keys() & earlier.keys():
        now, before = scans[scan_id], earlier[scan_id]
        entries[scan_id] = replace(now, split=before.split, as_found=before.as_found and now.group == before.group)
        is_first_reading = before.as_found and not before.frames  # the earlier release did not read `split`
        if now.asked not in (None, before.asked, before.split) and not is_first_reading:
            edited.add(scan_id)

    # A place keeps its split. If it turns out to be in both, runs have trained on it, so it is no test any more.
    members: dict[str, list[str]] = {}
    settled: dict[str, str] = {}
    for ids in same_place(entries):
        present = [scan_id for scan_id in ids if scan_id in scans]
        if not present:
            continue
        name = scans[present[0]].group
        members[name] = present
        had = {entries[scan_id].split for scan_id in ids if edited.isdisjoint(ids)}
        asked = {scans[scan_id].asked for scan_id in present}
        if "train" in had:
            settled[name] = "train"
        elif "val" in had | asked:
            settled[name] = "val"
        elif "train" in asked:
            settled[name] = "train"
        if not edited.isdisjoint(ids):
            entries |= {scan_id: replace(entries[scan_id], split=None, as_found=False) for scan_id in ids}

    held_out = {name for name, split in settled.items() if split == "val"}
    validation = validation_places(members.keys(), held_out, share, seed, trained=settled.keys() - held_out)

    division = Division(entries)
    for name, present in members.items():
        split = "val" if name in validation else "train"
        stays_as_found = all(entries[scan_id].as_found for scan_id in present)
        for scan_id in present:
            entry = entries[scan_id]
            if stays_as_found:
                division.places[scan_id] = entry.group
                if entry.split != split or (entry.split, entry.asked) == ("train", "val"):
                    division.outdated.append(scan_id)
            elif split == "train" and entry.asked == "val" and entry.split != "train":
                division.refused[scan_id] = f"it must be held out, and its place, {name}, is already in train.jsonl"
            else:
                division.places[scan_id] = name
                entries[scan_id] = replace(entry, split=split, as_found=False)
    return division


def with_added(own: Iterable[Json], added: Sequence[tuple[int, Json]], taken: Collection[str]) -> Iterator[Json]:
    """The import's rows, and a user's, each at the index that it had. The user's have `taken` some ids."""
    waiting = sorted(added, key=lambda pair: pair[0])[::-1]
    written = 0
    for row in own:
        while waiting and waiting[-1][0] <= written:
            yield waiting.pop()[1]
            written += 1
        if row["id"] not in taken:
            yield row
            written += 1
    for _, row in reversed(waiting):
        yield row
