"""The Nash prices of a market with linear demand, for many versions of that demand at once.

A product is what one company sells at one location. Demand is q = a + B p, and each company sets the prices of its
products to maximise Σ (p − cost) q, with no q below zero. A product that cannot be sold at a profit is withdrawn: in
its rivals' demand, it stands at the price at which its own demand is just zero.

The conditions are linear once it is known which products are withdrawn. They are solved directly, because an interval
needs thousands of solutions, and each location may have its own number of companies.
"""

from typing import NamedTuple

import numpy as np


class Prices(NamedTuple):
    """`prices` and `withdrawn` are (versions, products). `found` is False where there is no stable equilibrium."""

    prices: np.ndarray
    withdrawn: np.ndarray
    found: np.ndarray


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("vij,vj->vi", matrices, vectors)


def _withdraw(demand: np.ndarray, response: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least cuts in cost, none negative, under which no demand is negative; and whether they were found.

    A withdrawn product is priced as if its cost were cut until it just breaks even. `response` is how the equilibrium
    demand answers such cuts.
    """
    versions, products = demand.shape
    cuts, withdrawn, found = np.zeros(demand.shape), demand < 0, np.ones(versions, bool)
    pending, tolerance = np.flatnonzero(withdrawn.any(1)), 1e-9 * np.abs(demand).max(1, keepdims=True)
    for turn in range(20 + 4 * products):
        if not len(pending):
            break
        system = np.where(withdrawn[pending, :, None], response[pending], np.eye(products))
        singular = np.linalg.slogdet(system).sign == 0
        found[pending[singular]] = False
        pending, system = pending[~singular], system[~singular]
        out = withdrawn[pending]
        cuts[pending] = out * np.linalg.solve(system, -(out * demand[pending])[..., None])[..., 0]
        wrong = (cuts[pending] < 0) | (demand[pending] + _times(response[pending], cuts[pending]) < -tolerance[pending])
        # Switching every wrong product is quick but can cycle. Switching only the first is slow but sure.
        withdrawn[pending] ^= wrong if turn < 5 else wrong & (wrong.cumsum(1) == 1)
        pending = pending[wrong.any(1)]
    found[pending] = False
    return cuts, found


def nash_prices(coefficients: np.ndarray, costs: np.ndarray, owners: np.ndarray) -> Prices:
    """Solve each version of the market.

    Args:
        coefficients: (versions, products, 1 + products): a, and then B.
        costs: the cost of a unit of each product.
        owners: the company of each product.
    """
    intercepts, slopes = coefficients[..., 0], coefficients[..., 1:]
    # A company's best prices have q + own (p − cost) = 0.
    own = slopes.mT * (owners[:, None] == owners)
    has_peak = np.linalg.eigvalsh(own + own.mT)[:, -1] < 0
    # With the other sign, the best answers to a rise in prices are a larger rise still.
    found = has_peak & (np.linalg.slogdet(-slopes - own).sign > 0)
    inverse = np.linalg.inv(np.where(found[:, None, None], -slopes - own, np.eye(len(costs))))
    prices, by_cut = _times(inverse, intercepts - own @ costs), inverse @ own
    cuts, settled = _withdraw((intercepts + _times(slopes, prices)) * found[:, None], slopes @ by_cut)
    return Prices(prices + _times(by_cut, cuts), cuts > 0, found & settled)


def is_equilibrium(coefficients: np.ndarray, costs: np.ndarray, owners: np.ndarray, prices: np.ndarray) -> bool:
    """Check one solution against the profits: no demand is negative, and no company gains by moving one price."""
    intercepts, slopes = coefficients[:, 0], coefficients[:, 1:]
    size = np.abs(prices) + np.abs(costs)
    slack = 1e-7 * (np.abs(intercepts) + np.abs(slopes) @ size)
    # Row k is for the company that owns product k.
    owned, demand = owners[:, None] == owners, intercepts + slopes @ prices
    for step in (-0.5, -0.01, 0.01, 0.5):
        moved = prices + np.diag(step * size)
        moved_demand = intercepts + moved @ slopes.T
        gain = (owned * ((moved - costs) * moved_demand - (prices - costs) * demand)).sum(1)
        possible = ((moved_demand >= 0) | ~owned).all(1)
        if (possible & (gain > owned @ (slack * size))).any():
            return False
    return bool((demand >= -slack).all())
