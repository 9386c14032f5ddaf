"""How far a fit may be off, when the noise carries over from round to round and changes in size.

A fit is linear in the noise: its error is `weights.T @ noise`. The noise is taken to be independent shocks, each of its
own size, passed through a filter. The filter is unknown, and a short log says little about it, so no single one is
trusted: several are drawn, each as often as the residuals make it likely, and the errors are mixed over them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.fft

from jaxgames.tracing.caches import Cache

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


class _Spectra(NamedTuple):
    """For each candidate: 1 / the noise's variance at each frequency, and the sum of the variances' logarithms."""

    precisions: np.ndarray
    log_determinants: np.ndarray


_known_spectra = Cache[_Spectra](most_entries=8)


def _spectra(rounds: int) -> _Spectra:
    """Noise of different frequencies is nearly independent."""

    def compute() -> _Spectra:
        decay, share = _CANDIDATES.T[..., None]
        carried = (1 - decay**2) / (1 + decay**2 - 2 * decay * np.cos(np.pi * np.arange(rounds) / rounds))
        # Frequency zero is the mean of the log, whose variance is known exactly.
        carried[:, :1] -= 2 * decay * (1 - decay**rounds) / (rounds * (1 - decay) ** 2)
        variances = 1 - share + share * carried
        return _Spectra(1 / variances, np.log(variances).sum(1))

    return _known_spectra.get(rounds, compute, lambda found: found.precisions.nbytes)


def _to_cosines(series: np.ndarray) -> np.ndarray:
    """Each row as the weights of cosines of rising frequency. Sums of squares are kept, for rows of mean zero."""
    return scipy.fft.dct(series, norm="ortho", orthogonalize=False)


def _from_cosines(cosines: np.ndarray) -> np.ndarray:
    return scipy.fft.idct(cosines, norm="ortho", orthogonalize=False, overwrite_x=True)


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
        # Time, and then frequency, is on the last axis here, where the transforms are fastest.
        self.basis, self.weights, self.residuals = (_to_cosines(part.T.copy()) for part in (basis, weights, residuals))
        self.precisions, log_determinants = _spectra(self.rounds)
        # With each candidate filter undone: what makes the basis orthonormal again, and the residuals' part along it.
        both, count = np.vstack([self.basis, self.residuals]), len(self.basis)
        products = np.stack([self.precisions @ (both * row).T for row in self.basis], 1)
        roots = np.linalg.cholesky(products[..., :count])
        self.whiteners = np.linalg.inv(roots)
        self.explained = self.whiteners @ products[..., count:]
        squares = self.precisions @ (self.residuals**2).T - (self.explained**2).sum(1)
        self.filters = self._draw_filters(squares, log_determinants + 2 * np.log(roots.diagonal(0, 1, 2)).sum(1))

    def _draw_filters(self, squares: np.ndarray, log_determinants: np.ndarray) -> np.ndarray:
        """(FILTERS, m) candidates, at even quantiles of the posterior under the restricted likelihood."""
        decay, share = _CANDIDATES.T
        # From least to most persistent. A memory as long as the log cannot be told from its constant.
        order = np.argsort(share * decay / (1 - decay))
        order = order[1 / (1 - decay[order]) <= max(1, self.rounds / 2)]
        misfit = log_determinants[:, None] + self.freedom * np.log(np.maximum(squares, np.finfo(float).tiny))
        scores = (np.log(_PRIOR)[:, None] - misfit / 2)[order]
        cumulative = np.exp(scores - scores.max(0)).cumsum(0)
        quantiles = (np.arange(FILTERS) + 0.5) / FILTERS
        return order[(cumulative / cumulative[-1] < quantiles[:, None, None]).sum(1)]

    def _terms(self, candidate: int, refit: bool = False, outputs: np.ndarray | slice = slice(None)) -> _Terms:
        scale = np.sqrt(self.precisions[candidate])
        basis, weights = self.whiteners[candidate] @ (self.basis * scale), self.weights / scale
        shocks = self.residuals[outputs] * scale - self.explained[candidate].T[outputs] @ basis
        shift = -shocks @ weights.T if refit else np.zeros((len(shocks), len(weights)))
        weights = (weights @ basis.T) @ basis if refit else weights
        basis, weights, shocks = map(_from_cosines, (basis, weights, shocks))
        # The fit absorbs part of each shock. The power lies between those of the corrections HC2 and HC3, where short
        # logs are covered best. If the fit absorbs all of a shock, one of the usual size stands in.
        left = 1 - np.einsum("kt,kt->t", basis, basis)
        usual = np.sqrt(np.einsum("mt,mt->m", shocks, shocks) / self.freedom)[:, None]
        return _Terms(weights.T, np.where(left > 0.01, shocks / np.maximum(left, 0.01) ** 0.75, usual).T, shift)

    def stderr(self) -> np.ndarray:
        """(m, k) standard errors."""
        variance = np.zeros((len(self.residuals), len(self.weights)))
        for candidate in np.unique(self.filters):
            shares = (self.filters == candidate).sum(0) / FILTERS
            outputs = np.flatnonzero(shares)
            weights, shocks, _ = self._terms(candidate, outputs=outputs)
            variance[outputs] += shares[outputs, None] * ((shocks**2).T @ weights**2)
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
            columns = [terms[c].weights * terms[c].shocks[:, [i]] for i, c in enumerate(candidates)]
            by_round = np.stack(columns, 1)
            # One factor for all outputs keeps the correlation between them.
            flat = by_round.reshape(self.rounds, -1)
            factor = np.asarray(np.linalg.qr(flat, mode="r")) if self.rounds > flat.shape[1] else flat
            student = np.sqrt(self.freedom / generator.chisquare(self.freedom, (count, 1)))
            batch = (student * generator.normal(size=(count, len(factor))) @ factor).reshape(count, *by_round.shape[1:])
            batch[::2] += [terms[c].shift[i] for i, c in enumerate(candidates)]
            yield batch
