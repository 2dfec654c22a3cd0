"""Intervals that resample scenes, since questions and objects of one scene are not independent.

A metric is kept as a tally: for each scene, a numerator and a denominator, (..., scenes, 2). Its value is the
quotient of their sums, which covers means, accuracies, shares of variance and R^2 alike.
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
    """(1 + RESAMPLES, scenes): how often each scene is drawn. Row 0 is the data as it is."""
    drawn = (
        np.random.default_rng(0).multinomial(scenes, np.ones(scenes) / scenes, RESAMPLES)
        if scenes
        else np.zeros((RESAMPLES, 0))
    )
    return np.vstack([np.ones(scenes), drawn])


def tally(scenes: Sequence[str] | np.ndarray, values: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
    """The tally (scenes, 2) of the mean of `values`, or of those that are `counted`, given each one's scene."""
    index, weights = np.unique(scenes, return_inverse=True)[1], np.ones(len(values)) if counted is None else counted
    return np.stack([np.bincount(index, values * weights), np.bincount(index, weights)], 1)


def quotients(tallies: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """(..., scenes, 2) -> (..., draws); NaN where a draw has nothing to count."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return (tallies[..., 0] @ draws.T) / (tallies[..., 1] @ draws.T)


def finite(value: SupportsFloat) -> float | None:
    return float(value) if math.isfinite(value) else None


@lru_cache
def _widening(scenes: int) -> float:
    return student.ppf(0.975, scenes - 1) / norm.ppf(0.975) * math.sqrt(scenes / (scenes - 1))


def interval(values: np.ndarray, scenes: int) -> dict[str, float | None]:
    """The value and its 95% interval, from a statistic on each row of `resamples`. One scene gives none.

    With few scenes the percentiles lie too close together, so they are moved apart to the width of a t interval.
    """
    drawn, low, high = values[1:][np.isfinite(values[1:])], math.nan, math.nan
    if len(drawn) and scenes > 1:
        low, high = values[0] + (np.percentile(drawn, [2.5, 97.5]) - values[0]) * _widening(int(scenes))
    return {"value": finite(values[0]), "low": finite(low), "high": finite(high)}


def estimate(tallies: np.ndarray) -> dict[str, float | None]:
    """A tally (scenes, 2), or the mean of several (..., scenes, 2), with its interval."""
    tallies = tallies.reshape(math.prod(tallies.shape[:-2]), *tallies.shape[-2:])
    return interval(quotients(tallies, resamples(tallies.shape[1])).mean(0), int((tallies[0, :, 1] != 0).sum()))


def over_seeds(values: np.ndarray) -> dict[str, float | None]:
    """The mean, and twice its standard error."""
    spread = 2 * np.std(values, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return {"mean": finite(np.mean(values)), "two_se": finite(spread), "seeds": len(values)}


def paired(ours: np.ndarray, theirs: np.ndarray, scenes: int) -> dict[str, float | None]:
    """The difference of two arms, each (seeds, draws) on the same draws of scenes.

    The interval is over scenes, for the mean over seeds. The standard error is over seeds, paired in order, and needs
    as many seeds in both arms or one in theirs.
    """
    by_seed = ours[:, 0] - theirs[:, 0] if len(theirs) in (1, len(ours)) else np.array([math.nan])
    return interval(ours.mean(0) - theirs.mean(0), scenes) | {"two_se": over_seeds(by_seed)["two_se"]}


def show(result: dict[str, float | None], digits: int = 3, sign: str = "") -> str:
    if result["value"] is None:
        return "n/a"
    value, low, high = (
        None if result[key] is None else f"{result[key]:{sign}z.{digits}f}" for key in ("value", "low", "high")
    )
    return f"{value} [{low}, {high}]" if low else str(value)
