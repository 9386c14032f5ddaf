"""One linear fit, by least squares or through instruments, with the checks that the log can identify it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxgames.data.noise import Noise

# Below this, a combination of the standardised regressors counts as never having moved.
LEAST_VARIATION = 0.01
# The usual rule of thumb: below this first-stage F, the fit is biased and its standard errors are too small.
LEAST_STRENGTH = 10


class Unidentified(ValueError):
    """The log cannot tell the effects apart."""


@dataclasses.dataclass(frozen=True, eq=False)
class Regression:
    """m outputs, each a constant plus k slopes times the regressors.

    Attributes:
        coefficients: (m, 1 + k), with the constant first.
        residuals: (rounds, m).
        strength: the first-stage F of the regressor that the instruments move least, or NaN without instruments.
    """

    coefficients: np.ndarray
    residuals: np.ndarray
    noise: Noise
    strength: float


def _standardised(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns with mean 0 and length 1, and their former lengths. A constant column becomes zero."""
    centred = columns - columns.mean(0)
    varies = centred.std(0) > 1e-6 * np.abs(columns).max(0)
    lengths = np.where(varies, np.linalg.norm(centred, axis=0), np.inf)
    return centred / lengths, lengths


def _with_constant(basis: np.ndarray) -> np.ndarray:
    return np.column_stack([np.full(len(basis), len(basis) ** -0.5), basis])


def _check_variation(x: np.ndarray, names: Sequence[str]) -> None:
    for fixed in np.flatnonzero(~x.any(0))[:1].tolist():
        raise Unidentified(f"{names[fixed]} is constant")
    _, singular, right = np.linalg.svd(x, full_matrices=False)
    if singular[-1] < LEAST_VARIATION:
        tied = np.flatnonzero(np.abs(right[-1]) > 0.3 * np.abs(right[-1]).max())
        raise Unidentified(f"{' and '.join(names[k] for k in tied[:4].tolist())} move together")


def _first_stage(x: np.ndarray, instruments: np.ndarray, regressors: str, rounds: str) -> tuple[np.ndarray, float]:
    """The part of the standardised regressors that the instruments explain, and how strongly they do."""
    left, singular, _ = np.linalg.svd(_standardised(instruments)[0], full_matrices=False)
    basis = left[:, singular > 1e-6]
    count, needed = basis.shape[1], x.shape[1]
    if count < needed:
        raise Unidentified(
            f"{needed} {regressors} need {needed} instruments that vary apart from each other, got {count}"
        )
    if len(x) < count + 2:
        raise Unidentified(f"{count} instruments need at least {count + 2} {rounds}, got {len(x)}")
    loadings = basis.T @ x
    if np.linalg.svd(loadings, compute_uv=False)[-1] < 1e-6:
        raise Unidentified(f"the instruments do not move the {regressors} apart from each other")
    # Each regressor less what the others account for. Instruments that move all regressors alike are weak for these.
    apart = x @ np.linalg.inv(loadings.T @ loadings)
    explained, basis_and_constant = basis.T @ apart, _with_constant(basis)
    stderr = Noise(basis_and_constant, basis_and_constant, apart - basis @ explained).stderr()[:, 1:]
    with np.errstate(divide="ignore"):
        strength = (explained**2).sum(0) / (stderr**2).mean(1) / (count - needed + 1)
    return basis @ loadings, float(strength.min())


def regress(
    x: np.ndarray, z: np.ndarray, instruments: np.ndarray | None, names: Sequence[str], regressors: str, rounds: str
) -> Regression:
    """Fit z (rounds, m) to x (rounds, k). With instruments (rounds, any), by two-stage least squares.

    Args:
        names: what to call each column of x in an error.
        regressors: what to call them all.
        rounds: what to call the rows.
    """
    if len(x) < x.shape[1] + 2:
        raise Unidentified(
            f"{x.shape[1]} {regressors} need at least {x.shape[1] + 2} {rounds} without a gap, got {len(x)}"
        )
    standardised, lengths = _standardised(x)
    _check_variation(standardised, names)
    strength = np.nan
    if instruments is not None:
        standardised, strength = _first_stage(standardised, instruments, regressors, rounds)
    basis, triangle = np.linalg.qr(standardised)
    for_slopes = basis @ np.linalg.inv(triangle).T / lengths
    weights = np.column_stack([1 / len(x) - for_slopes @ x.mean(0), for_slopes])
    coefficients = z.T @ weights
    residuals = z - coefficients[:, 0] - x @ coefficients[:, 1:].T
    return Regression(coefficients, residuals, Noise(_with_constant(basis), weights, residuals), strength)


def recorded(values: np.ndarray) -> np.ndarray:
    """Which columns have a value in any row."""
    return ~np.isnan(values).all(0)


def without_gaps(x: np.ndarray, instruments: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Which rows have every value, and the instruments in those. An instrument that is never given does not count."""
    whole = ~np.isnan(x).any(1)
    if instruments is None:
        return whole, None
    instruments = instruments[:, recorded(instruments[whole])]
    whole &= ~np.isnan(instruments).any(1)
    return whole, instruments[whole]
