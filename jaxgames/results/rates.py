"""Fit the exponent p of a curve c·tᵖ, with an interval for the error that comes from having few seeds.

The records of a run are strongly correlated, so the usual interval of a regression is several times too narrow. With
every seed's curve at hand, the jackknife over seeds gives the error. With only the mean and its standard error, each
record's error is known, and its correlation in time is inferred from how the mean wanders about the fitted line.
"""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from jaxgames.results.sweep import Sweep

LEVEL = 0.95
# More records than these would add work and little information.
_MOST_RECORDS = 80


class Curves(NamedTuple):
    """`mean` and `stderr` are (curves, records), and `runs`, if kept, is (curves, seeds, records)."""

    times: np.ndarray
    mean: np.ndarray
    stderr: np.ndarray
    runs: np.ndarray | None
    seeds: int


def window(times: np.ndarray, start: float | None) -> np.ndarray:
    """The positions of the records to fit: from `start` on, and spaced evenly in log t where there are many."""
    distinct, first = np.unique(times, return_index=True)
    positive = distinct[distinct > 0]
    if start is None:
        start = min([distinct[-1] / 10, *positive[-2:]])
    kept = first[(distinct >= start) & (distinct > 0)]
    if len(kept) < 2:
        raise ValueError(
            f"rate needs at least two records after step 0 and from start on, got {len(kept)}; pass an earlier start, "
            "or record more often"
        )
    if len(kept) <= _MOST_RECORDS:
        return kept
    even = np.geomspace(times[kept[0]], times[kept[-1]], _MOST_RECORDS)
    return kept[np.unique(np.rint(np.interp(even, times[kept], np.arange(len(kept)))).astype(int))]


def student_quantile(freedom: int) -> float:
    """The half-width, in standard errors, of Student's interval. With t = √ν tan θ, θ has the density cos^(ν−1) θ."""
    edges = np.linspace(0, min(np.pi / 2, 12 / freedom**0.5), 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(LEVEL * mass[-1], mass, edges[1:])))


def _correlations(log_times: np.ndarray) -> np.ndarray:
    """Candidates for the correlation between records: noise that is white, rough or smooth in log t, and mixtures."""
    lag = np.abs(log_times[:, None] - log_times)
    rough = [np.exp(-lag / length) for length in (*np.geomspace(0.004, 2, 12), 20)]
    smooth = [(1 + lag / length) * np.exp(-lag / length) for length in np.geomspace(0.05, 1.5, 5)]
    pure = [np.eye(len(lag)), *rough, *smooth]
    mixed = [(a + b) / 2 for a, b in itertools.combinations(pure, 2)]
    # A little white noise stands for rounding, and keeps the matrices invertible.
    return np.array(pure + mixed) + 1e-7 * np.eye(len(lag))


def _inferred_variance(log_times: np.ndarray, weights: np.ndarray, logs: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The slope's variance under each candidate correlation, averaged by how well that explains the residuals."""
    correlations, line = _correlations(log_times), np.stack([np.ones_like(log_times), log_times], 1)
    whiten = np.linalg.inv(np.linalg.cholesky(correlations))
    log_determinant = -2 * np.log(np.einsum("kii->ki", whiten)).sum(1)
    smoothing, variances = line @ np.linalg.pinv(line), np.zeros(len(logs))
    for k in np.flatnonzero(np.isfinite(logs + errors).all(1) & (errors > 0).any(1)):
        # The standard errors are noisy themselves, so they are replaced by a power of t of the same mean square.
        floored: np.ndarray = errors[k].clip(errors[k].max() * 1e-3)
        scale = np.exp(smoothing @ np.log(floored))
        scale *= np.sqrt(np.mean((errors[k] / scale) ** 2))
        columns = np.c_[line, logs[k] - smoothing @ logs[k]] / scale[:, None]
        # R's diagonal holds all that the restricted likelihood needs: the design's determinant and the residuals' norm.
        r = np.abs(np.einsum("kii->ki", np.linalg.qr(whiten @ columns, mode="r")))
        deviance = log_determinant + 2 * np.log(r[:, :2]).sum(1) + (r[:, 2:] ** 2).sum(1)
        each = correlations @ (weights * scale) @ (weights * scale)
        # One curve cannot always tell the candidates apart. Weighting by their own variance leans to the wider ones.
        variances[k] = np.average(each, weights=each * np.exp((deviance.min() - deviance) / 2))
    return variances


def fit(curves: Curves) -> np.ndarray:
    """(exponent, lower, upper) for each curve. NaN for one that is zero, not finite, or changes sign."""
    log_times, seeds = np.log(curves.times / curves.times[0]), curves.seeds
    centred = log_times - log_times.mean()
    weights = centred / (centred @ centred)
    with np.errstate(all="ignore"):
        sign = np.sign(curves.mean[:, -1:])
        logs = np.log(sign * curves.mean)
        exponent = np.where(np.isfinite(logs).all(1), logs @ weights, np.nan)
        if seeds == 1:
            return np.stack([exponent, np.nan * exponent, np.nan * exponent])
        if curves.runs is None:
            variance = _inferred_variance(log_times, weights, logs, curves.stderr / np.abs(curves.mean))
        else:
            without_one = (curves.runs.sum(1, keepdims=True) - curves.runs) * sign[:, None]
            variance = (seeds - 1) * np.var(np.log(without_one) @ weights, 1)
    # If leaving out one seed leaves no power law, the exponent could be anything.
    margin = student_quantile(seeds - 1) * np.sqrt(np.where(np.isnan(variance), np.inf, variance))
    return np.stack([exponent, exponent - margin, exponent + margin])


def of_sweep(result: "Sweep", metric: str, start: float | None) -> xr.Dataset:
    """`fit`, for each cell and each entry of the metric."""
    along, seeds = result.along, result.status.sizes["seed"]
    each = result.metric(metric).isel({along: 0}, drop=True).drop_vars("observations", errors="ignore")

    def rows(values: xr.Dataset, *seed: str) -> np.ndarray:
        ordered = values[metric].transpose(*each.dims, *seed, along).values
        return ordered.reshape(each.size, *ordered.shape[each.ndim :])

    parts = [rows(result.mean), rows(result.stderr), rows(result.runs, "seed") if result._runs is not None else None]
    # A record under a budget of observations holds the last step that did not pass it.
    stride = result.observations_per_step if along == "observations" else xr.ones_like(result.diverged)
    strides, found = stride.broadcast_like(each).transpose(*each.dims).values.ravel(), np.empty((3, each.size))
    for length in np.unique(strides):
        times, own = result.mean[along].values // length * length, strides == length
        used = window(times, start)
        mean, stderr, *runs = (part[..., used][own].astype(float) for part in parts if part is not None)
        found[:, own] = fit(Curves(times[used], mean, stderr, runs[0] if runs else None, seeds))
    named = zip(("exponent", "lower", "upper"), found, strict=True)
    return xr.Dataset({name: each.copy(data=values.reshape(each.shape)) for name, values in named})
