"""Bootstrap intervals that resample places, since the photos, questions and objects of one place are not independent.

A metric is kept as a tally: for each place, a numerator and a denominator, (..., places, 2). Its value is the
quotient of their sums, which covers means, accuracies, fractions of variance and R^2 alike.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import SupportsFloat

import numpy as np
from scipy.special import ndtri, stdtrit

from topofuse.common.json_files import Json

RESAMPLES = 1000
UNBOUNDED = (-math.inf, math.inf)


@lru_cache(maxsize=8)
def resamples(places: int) -> np.ndarray:
    """How often each place is drawn in each resample, (1 + RESAMPLES, places). Row 0 is the data as it is."""
    if not places:
        return np.zeros((1 + RESAMPLES, 0))
    once_each = np.ones(places)
    drawn = np.random.default_rng(0).multinomial(places, once_each / places, RESAMPLES)
    return np.vstack([once_each, drawn])


def tally(places: Sequence[str] | np.ndarray, values: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
    """The tally (places, 2) of the mean of `values`, or of those that are `counted`, given each one's place."""
    _, place_index = np.unique(places, return_inverse=True)
    weights = np.ones(len(values)) if counted is None else counted
    numerators = np.bincount(place_index, values * weights)
    denominators = np.bincount(place_index, weights)
    return np.stack([numerators, denominators], 1)


def by_place(tallies: np.ndarray, places: Sequence[str] | np.ndarray) -> np.ndarray:
    """Sum the tallies of clips or scenes (..., n, 2), given each one's place: (..., places, 2), in the order given."""
    number = {place: index for index, place in enumerate(dict.fromkeys(places))}
    summed = np.zeros((*tallies.shape[:-2], len(number), 2))
    for index, place in enumerate(places):
        summed[..., number[place], :] += tallies[..., index, :]
    return summed


def counted_places(tallies: np.ndarray) -> int:
    """How many places have the metric, which sets the width of its interval. Of several tallies, the fewest."""
    return int(np.count_nonzero(tallies[..., 1], axis=-1).min())


def quotients(tallies: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The metric on each draw of places: (..., places, 2) -> (..., draws). It is NaN where nothing is counted."""
    with np.errstate(divide="ignore", invalid="ignore"):
        numerators = tallies[..., 0] @ draws.T
        denominators = tallies[..., 1] @ draws.T
        return numerators / denominators


def finite(value: SupportsFloat) -> float | None:
    """The value as JSON can hold it: None in place of NaN or infinity."""
    return float(value) if math.isfinite(value) else None


@lru_cache
def _widening(places: int) -> float:
    """How much wider a 95% t interval is than the bootstrap's, which is normal and lacks Bessel's correction."""
    t_over_normal = stdtrit(places - 1, 0.975) / ndtri(0.975)
    return t_over_normal * math.sqrt(places / (places - 1))


def interval(values: np.ndarray, places: int) -> dict[str, float | None]:
    """The value and its 95% interval, from a statistic on each row of `resamples`. One place gives no interval.

    With few places the percentiles lie too close together, so they are moved apart to the width of a t interval.
    """
    value = values[0]
    drawn = values[1:]
    drawn = drawn[np.isfinite(drawn)]
    if len(drawn) == 0 or places <= 1:
        return {"value": finite(value), "low": None, "high": None}
    offsets = np.percentile(drawn, [2.5, 97.5]) - value
    low, high = value + offsets * _widening(int(places))
    return {"value": finite(value), "low": finite(low), "high": finite(high)}


def estimate(tallies: np.ndarray) -> dict[str, float | None]:
    """The value of a tally (places, 2), or the mean value of several (..., places, 2), with its interval."""
    count = math.prod(tallies.shape[:-2])
    tallies = tallies.reshape(count, *tallies.shape[-2:])  # (count, places, 2)
    draws = resamples(tallies.shape[1])
    values = quotients(tallies, draws).mean(0)
    return interval(values, counted_places(tallies))


def two_se(values: np.ndarray) -> float | None:
    """Twice the standard error of the mean, from one value for each seed. One seed gives none."""
    if len(values) < 2:
        return None
    return finite(2 * np.std(values, ddof=1) / math.sqrt(len(values)))


def compare(
    ours: np.ndarray,
    theirs: np.ndarray,
    places: int,
    bounds: tuple[float, float] = UNBOUNDED,
    their_places: int | None = None,
) -> tuple[Json, Json]:
    """An arm's mean over its seeds, and its paired difference from another arm: each a value, low, high and two_se.

    Both arms are (seeds, draws), on the same draws. `places` is how many have the metric in our arm, and `their_places`
    in theirs, if that differs. Intervals are cut to what a metric within `bounds` allows.
    """
    mean = interval(ours.mean(0), places)
    mean["two_se"] = two_se(ours[:, 0])

    fewest = places if their_places is None else min(places, their_places)
    difference = interval(ours.mean(0) - theirs.mean(0), fewest)

    # Seeds are paired in order, which needs as many in both arms, or one in theirs.
    difference["two_se"] = None
    if len(theirs) in (1, len(ours)):
        difference["two_se"] = two_se(ours[:, 0] - theirs[:, 0])

    least, most = bounds
    return within(mean, least, most), within(difference, least - most, most - least)


def within(result: dict[str, float | None], least: float, most: float) -> dict[str, float | None]:
    """The result with its interval cut to the values that are possible. With few places it can reach past them."""
    low = result["low"]
    high = result["high"]
    if low is None or high is None:
        return result
    return result | {"low": min(max(low, least), most), "high": max(min(high, most), least)}


def show(result: Json, digits: int = 3, sign: str = "") -> str:
    """A result as "value [low, high]", or as its value alone if it has no interval. `sign="+"` signs every number."""
    style = f"{sign}z.{digits}f"  # "z" prints -0.0 as 0.0
    if result["value"] is None:
        return "n/a"
    if result["low"] is None:
        return f"{result['value']:{style}}"
    return f"{result['value']:{style}} [{result['low']:{style}}, {result['high']:{style}}]"


def show_with_seeds(result: Json, digits: int, sign: str = "") -> str:
    """As `show`, followed by ± twice the standard error over seeds, if there is one."""
    text = show(result, digits, sign)
    if result["two_se"] is not None:
        text += f" ± {result['two_se']:.{digits}f}"
    return text
