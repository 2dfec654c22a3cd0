"""Bootstrap intervals that resample scenes, since the questions and objects of one scene are not independent.

A metric is kept as a tally: for each scene, a numerator and a denominator, (..., scenes, 2). Its value is the
quotient of their sums, which covers means, accuracies, fractions of variance and R^2 alike.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import SupportsFloat

import numpy as np
from scipy.stats import norm
from scipy.stats import t as student

RESAMPLES = 1000


@lru_cache(maxsize=8)
def resamples(scenes: int) -> np.ndarray:
    """How often each scene is drawn in each resample, (1 + RESAMPLES, scenes). Row 0 is the data as it is."""
    if not scenes:
        return np.zeros((1 + RESAMPLES, 0))
    once_each = np.ones(scenes)
    drawn = np.random.default_rng(0).multinomial(scenes, once_each / scenes, RESAMPLES)
    return np.vstack([once_each, drawn])


def tally(scenes: Sequence[str] | np.ndarray, values: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
    """The tally (scenes, 2) of the mean of `values`, or of those that are `counted`, given each one's scene."""
    _, scene_index = np.unique(scenes, return_inverse=True)
    weights = np.ones(len(values)) if counted is None else counted
    numerators = np.bincount(scene_index, values * weights)
    denominators = np.bincount(scene_index, weights)
    return np.stack([numerators, denominators], 1)


def quotients(tallies: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The metric on each draw of scenes: (..., scenes, 2) -> (..., draws). It is NaN where nothing is counted."""
    with np.errstate(divide="ignore", invalid="ignore"):
        numerators = tallies[..., 0] @ draws.T
        denominators = tallies[..., 1] @ draws.T
        return numerators / denominators


def finite(value: SupportsFloat) -> float | None:
    """The value as JSON can hold it: None in place of NaN or infinity."""
    return float(value) if math.isfinite(value) else None


@lru_cache
def _widening(scenes: int) -> float:
    """How much wider a 95% t interval is than the bootstrap's, which is normal and lacks Bessel's correction."""
    t_over_normal = student.ppf(0.975, scenes - 1) / norm.ppf(0.975)
    return t_over_normal * math.sqrt(scenes / (scenes - 1))


def interval(values: np.ndarray, scenes: int) -> dict[str, float | None]:
    """The value and its 95% interval, from a statistic on each row of `resamples`. One scene gives no interval.

    With few scenes the percentiles lie too close together, so they are moved apart to the width of a t interval.
    """
    value = values[0]
    drawn = values[1:]
    drawn = drawn[np.isfinite(drawn)]
    if len(drawn) == 0 or scenes <= 1:
        return {"value": finite(value), "low": None, "high": None}
    offsets = np.percentile(drawn, [2.5, 97.5]) - value
    low, high = value + offsets * _widening(int(scenes))
    return {"value": finite(value), "low": finite(low), "high": finite(high)}


def estimate(tallies: np.ndarray) -> dict[str, float | None]:
    """The value of a tally (scenes, 2), or the mean value of several (..., scenes, 2), with its interval."""
    count = math.prod(tallies.shape[:-2])
    tallies = tallies.reshape(count, *tallies.shape[-2:])  # (count, scenes, 2)
    draws = resamples(tallies.shape[1])
    values = quotients(tallies, draws).mean(0)
    counted_scenes = int(np.count_nonzero(tallies[0, :, 1]))
    return interval(values, counted_scenes)


def over_seeds(values: np.ndarray) -> dict[str, float | None]:
    """The mean of one value for each seed, and twice its standard error."""
    seeds = len(values)
    two_se = math.nan
    if seeds > 1:
        two_se = 2 * np.std(values, ddof=1) / math.sqrt(seeds)
    return {"mean": finite(np.mean(values)), "two_se": finite(two_se), "seeds": seeds}


def paired(ours: np.ndarray, theirs: np.ndarray, scenes: int) -> dict[str, float | None]:
    """The difference of two arms of an experiment, each (seeds, draws) on the same draws of scenes.

    The interval is over scenes, for the mean over seeds. The standard error is over seeds, paired in order, and needs
    as many seeds in both arms or one in theirs.
    """
    difference = interval(ours.mean(0) - theirs.mean(0), scenes)
    two_se = None
    if len(theirs) in (1, len(ours)):
        two_se = over_seeds(ours[:, 0] - theirs[:, 0])["two_se"]
    return difference | {"two_se": two_se}


def within(result: dict[str, float | None], least: float, most: float) -> dict[str, float | None]:
    """The result with its interval cut to the values that are possible. With few scenes it can reach past them."""
    low = result["low"]
    high = result["high"]
    if low is None or high is None:
        return result
    return result | {"low": min(max(low, least), most), "high": max(min(high, most), least)}


def show(result: dict[str, float | None], digits: int = 3, sign: str = "") -> str:
    """A result as "value [low, high]", or as its value alone if it has no interval. `sign="+"` signs every number."""

    def formatted(key: str) -> str | None:
        if result[key] is None:
            return None
        return f"{result[key]:{sign}z.{digits}f}"  # "z" prints -0.0 as 0.0

    if result["value"] is None:
        return "n/a"
    if result["low"] is None:
        return f"{formatted('value')}"
    return f"{formatted('value')} [{formatted('low')}, {formatted('high')}]"
