"""Which places of an import are held out for validation."""

from collections.abc import Collection

from topofuse.common import files


def validation_places(places: Collection[str], held_out: Collection[str], share: float, seed: int) -> set[str]:
    """The `held_out` places, and as many others, drawn by the seed, as bring them up to `share` of all places.

    With a share above 0, two or more places leave neither split empty, unless all of them are held out.
    """
    wanted = 0
    if share > 0:
        wanted = max(round(share * len(places)), 1)
        wanted = min(wanted, len(places) - 1)
    others = sorted(set(places) - set(held_out), key=lambda place: files.digest(seed, place))
    missing = max(wanted - len(held_out), 0)
    return {*held_out, *others[:missing]}
