"""How far a fit may be off, when the noise carries over from round to round and changes in size.

A fit is linear in the noise: its error is `weights.T @ noise`. The noise is taken to be independent shocks, each of its
own size, passed through a filter. The filter is unknown, and a short log says little about it, so no single one is
trusted: several are drawn, each as often as the residuals make it likely, and the errors are mixed over them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# How many filters are drawn for each column of residuals.
FILTERS = 20
# Each candidate is (decay, share): noise k rounds apart has the correlation share · decay^k. The first is independence.
_CANDIDATES = np.array(
    [(0.0, 0.0)]
    + [(np.tanh(step / 10), 1.0) for step in range(-12, 27) if step > 0 or (step < 0 and step % 2 == 0)]
    + [(np.tanh(step / 10), share) for step in range(8, 27, 3) for share in (0.25, 0.5, 0.75)]
)
# Before the residuals are seen, independence is as likely as all the rest. Otherwise short logs get needless width.
_PRIOR = np.sqrt(1 - _CANDIDATES[:, 0] ** 2) * np.where(_CANDIDATES[:, 1] == 1, 1, 0.5)
_PRIOR[0] = _PRIOR[1:].sum()


def _spectrum(candidate: int, rounds: int) -> np.ndarray:
    """The noise's variance at each frequency. Noise of different frequencies is nearly independent."""
    decay, share = _CANDIDATES[candidate]
    carried = (1 - decay**2) / (1 + decay**2 - 2 * decay * np.cos(np.pi * np.arange(rounds) / rounds))
    # Frequency zero is the mean of the log, whose variance is known exactly.
    carried[0] -= 2 * decay * (1 - decay**rounds) / (rounds * (1 - decay) ** 2)
    return 1 - share + share * carried


def _to_cosines(series: np.ndarray) -> np.ndarray:
    """Each column as the weights of cosines of rising frequency. Sums of squares are kept, for columns of mean zero."""
    rounds = len(series)
    mirrored = np.fft.rfft(np.concatenate([series, series[::-1]]), axis=0)[:rounds]
    return (mirrored * np.exp(-0.5j * np.pi * np.arange(rounds) / rounds)[:, None]).real / np.sqrt(2 * rounds)


def _from_cosines(cosines: np.ndarray) -> np.ndarray:
    rounds = len(cosines)
    mirrored = cosines * np.exp(0.5j * np.pi * np.arange(rounds) / rounds)[:, None] * np.sqrt(2 * rounds)
    return np.fft.irfft(mirrored, 2 * rounds, axis=0)[:rounds]


class _Terms(NamedTuple):
    """The error of a fit under one filter is `shocks.T @ weights`, with the sign of each round's shock unknown.

    Attributes:
        weights: (rounds, k).
        shocks: (rounds, m).
        shift: (m, k), this fit's coefficients less those of the plain fit.
    """

    weights: np.ndarray
    shocks: np.ndarray
    shift: np.ndarray


class Noise:
    """The errors of a fit of m outputs with k coefficients each.

    Args:
        basis: (rounds, k), orthonormal columns that span the regressors and the constant.
        weights: (rounds, k), by which the noise of each round enters each coefficient.
        residuals: (rounds, m), in the order of time.
    """

    def __init__(self, basis: np.ndarray, weights: np.ndarray, residuals: np.ndarray) -> None:
        self.rounds, self.freedom = len(basis), len(basis) - basis.shape[1]
        self.basis, self.weights, self.residuals = map(_to_cosines, (basis, weights, residuals))
        self.filters = self._draw_filters()

    def _whitened(self, candidate: int) -> tuple[np.ndarray, np.ndarray, float]:
        """The basis and the residuals with a filter undone, and the log determinant that the likelihood needs."""
        deviation = np.sqrt(_spectrum(candidate, self.rounds))[:, None]
        basis, residuals = self.basis / deviation, self.residuals / deviation
        root = np.linalg.cholesky(basis.T @ basis)
        basis = basis @ np.linalg.inv(root).T
        log_determinant = 2 * (np.log(deviation).sum() + np.log(root.diagonal()).sum())
        return basis, residuals - basis @ (basis.T @ residuals), log_determinant

    def _draw_filters(self) -> np.ndarray:
        """(FILTERS, m) candidates, at even quantiles of the posterior under the restricted likelihood."""
        decay, share = _CANDIDATES.T
        # From least to most persistent. A memory as long as the log cannot be told from its constant.
        order = np.argsort(share * decay / (1 - decay))
        order = order[1 / (1 - decay[order]) <= max(1, self.rounds / 2)]
        scores = []
        for candidate in order:
            _, shocks, log_determinant = self._whitened(candidate)
            squares = np.maximum((shocks**2).sum(0), np.finfo(float).tiny)
            scores.append(np.log(_PRIOR[candidate]) - (log_determinant + self.freedom * np.log(squares)) / 2)
        cumulative = np.exp(scores - np.max(scores, 0)).cumsum(0)
        quantiles = (np.arange(FILTERS) + 0.5) / FILTERS
        return order[(cumulative / cumulative[-1] < quantiles[:, None, None]).sum(1)]

    def _terms(self, candidate: int, refit: bool = False) -> _Terms:
        basis, shocks, _ = self._whitened(candidate)
        weights = self.weights * np.sqrt(_spectrum(candidate, self.rounds))[:, None]
        shift = -shocks.T @ weights * refit
        weights = basis @ (basis.T @ weights) if refit else weights
        columns = basis.shape[1]
        basis, weights, shocks = np.hsplit(_from_cosines(np.hstack([basis, weights, shocks])), [columns, 2 * columns])
        # The fit absorbs part of each shock. The power lies between those of the corrections HC2 and HC3, where short
        # logs are covered best. If the fit absorbs all of a shock, one of the usual size stands in.
        left = 1 - (basis**2).sum(1, keepdims=True)
        usual = np.sqrt((shocks**2).sum(0) / self.freedom)
        return _Terms(weights, np.where(left > 0.01, shocks / np.maximum(left, 0.01) ** 0.75, usual), shift)

    def stderr(self) -> np.ndarray:
        """(m, k) standard errors."""
        variance = np.zeros((self.residuals.shape[1], self.weights.shape[1]))
        for candidate in np.unique(self.filters):
            weights, shocks, _ = self._terms(candidate)
            variance += (self.filters == candidate).mean(0)[:, None] * ((shocks**2).T @ weights**2)
        return np.sqrt(variance)

    def corrections(self, generator: np.random.Generator, count: int, refit: bool) -> Iterator[np.ndarray]:
        """What may have to be added to the coefficients to get the true ones: `FILTERS` batches of (count, m, k).

        Args:
            refit: whether to use the fit with the filter undone, which is generalised least squares. Where regressors
                and noise both drift, it is far more precise, and shows on which side the plain fit errs. Its errors are
                then laid around each of the two fits in turn, so that an interval spans both and keeps its level.
                It is not valid with instruments.
        """
        terms = {candidate: self._terms(candidate, refit) for candidate in np.unique(self.filters)}
        for candidates in self.filters:
            by_round = np.stack([terms[c].weights * terms[c].shocks[:, [i]] for i, c in enumerate(candidates)], 1)
            # One factor for all outputs keeps the correlation between them.
            flat = by_round.reshape(self.rounds, -1)
            factor = np.asarray(np.linalg.qr(flat, mode="r")) if self.rounds > flat.shape[1] else flat
            student = np.sqrt(self.freedom / generator.chisquare(self.freedom, (count, 1)))
            batch = (student * generator.normal(size=(count, len(factor))) @ factor).reshape(count, *by_round.shape[1:])
            batch[::2] += [terms[c].shift[i] for i, c in enumerate(candidates)]
            yield batch
