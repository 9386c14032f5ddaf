"""The equilibrium prices that a log of prices and demand implies, and how sure each of them is."""

import math

import numpy as np
import pandas as pd

from jaxgames.data.market import is_equilibrium, nash_prices
from jaxgames.data.noise import FILTERS
from jaxgames.data.price_log import PriceLog
from jaxgames.data.regression import LEAST_STRENGTH, Regression, Unidentified, recorded, regress, without_gaps

DRAWS, LEVEL = 4000, 0.95
MOST_PRODUCTS = 200
# A product that is on sale in less than this share of a market's periods would cost the others most of theirs.
_LEAST_SHARE = 0.1
_FIGURES = "price lower upper cost demand slope slope_stderr periods correlation instrument_f".split()


class _Market:
    """Products whose prices move each other's demand. A product is what one company sells at one location.

    Attributes:
        figures: for each column of the result, a value for each product.
        notes: for each product, what the reader must know of its figures.
    """

    def __init__(self, log: PriceLog, costs: np.ndarray, places: list[int]) -> None:
        owners, positions = np.nonzero(recorded(log.prices[..., places]))
        self.owners, self.places = owners, np.array(places)[positions]
        self.prices, self.demand = log.prices[:, self.owners, self.places], log.demand[:, self.owners, self.places]
        self.instruments = (
            None if log.instruments is None else log.instruments[..., places].reshape(len(log.prices), -1)
        )
        self.names = [
            log.companies[company] + f" at {log.locations[place]}" * (len(places) > 1)
            for company, place in zip(self.owners, self.places, strict=True)
        ]
        self.figures = {name: np.full(len(owners), np.nan) for name in _FIGURES}
        self.figures["cost"] = costs[self.owners, self.places]
        self.notes: list[list[str]] = [[] for _ in owners]
        self.fitted = np.arange(len(owners))

    def note(self, text: str, where: np.ndarray | bool = True) -> None:
        for product in self.fitted[np.broadcast_to(where, self.fitted.shape)]:
            self.notes[product].append(text)

    def record(self, **figures: np.ndarray | float) -> None:
        for name, values in figures.items():
            self.figures[name][self.fitted] = values

    def leave_out_rare_products(self) -> np.ndarray:
        """The periods that remain: those in which the market was without such products."""
        on_sale = ~np.isnan(self.prices)
        counts = on_sale.sum(0)
        self.record(periods=counts)
        rare = counts < _LEAST_SHARE * counts.max()
        self.note(f"left out: on sale in under {_LEAST_SHARE:.0%} of the periods", rare)
        self.fitted = self.fitted[~rare]
        return ~on_sale[:, rare].any(1)

    def fit(self) -> tuple[Regression, np.ndarray]:
        """The fitted demand, and the past prices that it rests on."""
        kept = self.leave_out_rare_products()
        prices, demand = self.prices[kept][:, self.fitted], self.demand[kept][:, self.fitted]
        whole, instruments = without_gaps(prices, None if self.instruments is None else self.instruments[kept])
        self.record(periods=whole.sum())
        names = [f"the price of {self.names[product]}" for product in self.fitted]
        fit = regress(prices[whole], demand[whole], instruments, names, "prices", "periods")
        squares = np.maximum((fit.residuals**2).sum(0), np.finfo(float).tiny)
        self.record(
            slope=fit.coefficients.diagonal(1),
            slope_stderr=fit.noise.stderr().diagonal(1),
            correlation=(fit.residuals[1:] * fit.residuals[:-1]).sum(0) / squares,
            instrument_f=fit.strength,
        )
        return fit, prices[whole]

    def solve(self, seed: int) -> None:
        try:
            fit, past = self.fit()
        except Unidentified as error:
            return self.note(f"cannot fit demand: {error}")
        if weak := fit.strength < LEAST_STRENGTH:
            self.note(f"weak instruments (F = {fit.strength:.2g}, below {LEAST_STRENGTH})")
        costs, owners = self.figures["cost"][self.fitted], self.owners[self.fitted]
        slopes = fit.coefficients.diagonal(1)
        # A slope that is zero but for rounding would give a huge price.
        if (rising := slopes * past.std(0) >= -1e-9 * np.abs(fit.coefficients[:, 0])).any():
            name = self.names[self.fitted[rising][0]]
            return self.note(
                f"no best price: demand for {name} does not fall with its price (slope {slopes[rising][0]:.3g})"
            )
        (prices,), (withdrawn,), (found,) = nash_prices(fit.coefficients[None], costs, owners)
        if not (found and is_equilibrium(fit.coefficients, costs, owners, prices)):
            return self.note("no stable equilibrium: demand answers other prices too strongly beside its own")
        unbounded = np.zeros(len(prices)), np.full(len(prices), np.inf)
        lower, upper = unbounded if weak else _interval(fit, costs, owners, prices, seed)
        self.note("no price is profitable", withdrawn)
        self.note("a rival withdraws", ~withdrawn & (withdrawn & (owners[:, None] != owners)).any(1))
        self.note("weak: the log sets no upper bound", ~withdrawn & np.isinf(upper) & (not weak))
        self.note("may not be profitable", ~withdrawn & (lower < costs) & (not weak))
        self.note("outside the past prices", ~withdrawn & ((prices < past.min(0)) | (prices > past.max(0))))
        # Nobody sells below cost, except to draw demand to another location of their own.
        lower = np.where(prices >= costs, np.maximum(lower, costs), lower)
        shown = np.where(withdrawn, np.nan, [prices, lower, upper])
        demand = np.where(withdrawn, 0, fit.coefficients[:, 0] + fit.coefficients[:, 1:] @ prices)
        return self.record(price=shown[0], lower=shown[1], upper=shown[2], demand=demand)


def _versions(
    fitted: np.ndarray, corrections: np.ndarray, costs: np.ndarray, owners: np.ndarray, prices: np.ndarray
) -> np.ndarray:
    """The prices under each correction. Where there is no equilibrium, each is 0 or infinite, as it was heading."""
    versions, _, found = nash_prices(fitted + corrections, costs, owners)
    if not found.all():
        # Bisect for the last equilibrium on the way from the fit.
        corrections, last, reached = corrections[~found], np.tile(prices, ((~found).sum(), 1)), np.zeros((~found).sum())
        for step in 0.5 ** np.arange(1, 5):
            nearer, _, exists = nash_prices(fitted + (reached + step)[:, None, None] * corrections, costs, owners)
            last[exists], reached = nearer[exists], reached + step * exists
        versions[~found] = np.where(last >= prices, np.inf, 0)
    return versions


def _interval(fit: Regression, costs: np.ndarray, owners: np.ndarray, prices: np.ndarray, seed: int) -> np.ndarray:
    """Solve the market for many versions of demand that the log leaves possible, and keep the middle prices."""
    batches = fit.noise.corrections(np.random.default_rng(seed), DRAWS // FILTERS, refit=math.isnan(fit.strength))
    # Small markets are solved in one go, and large ones a batch at a time to bound the memory.
    parts = [np.concatenate(list(batches))] if len(costs) < 10 else batches
    versions = np.concatenate([_versions(fit.coefficients, part, costs, owners, prices) for part in parts])
    lower, upper = np.quantile(versions, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], 0, method="nearest")
    return np.stack([np.minimum(lower, prices), np.maximum(upper, prices)])


def equilibrium_prices(log: PriceLog, costs: np.ndarray | float, dense: bool = False, seed: int = 0) -> pd.DataFrame:
    """A row for each company at each location where it sells. A row without a price has a `note` that says why.

    Args:
        costs: the cost of a unit, broadcast to (companies, locations).
        dense: whether prices move demand at other locations too. Otherwise each location is fitted as if alone.

    Example:
        >>> import numpy as np
        >>> from jaxgames.data.fitted_pricing import equilibrium_prices
        >>> prices = np.random.default_rng(0).uniform(4, 9, (20, 2, 1))
        >>> log = jg.data.PriceLog(prices, 100 - 10 * prices + 4 * prices[:, ::-1], ("A", "B"), ("Town",))
        >>> equilibrium_prices(log, 2.0)["price"].round(3).tolist()
        [7.5, 7.5]
    """
    sold = recorded(log.prices)
    costs = np.broadcast_to(np.asarray(costs, float), sold.shape)
    for company, place in np.argwhere(sold & np.isnan(costs))[:1]:
        where = f" at {log.locations[place]}" * (len(log.locations) > 1)
        raise ValueError(f"the cost column must have a value for {log.companies[company]}{where}, got none")
    if (products := sold.sum() if dense else sold.sum(0).max()) > MOST_PRODUCTS:
        remedy = "leave out --dense" if dense else "keep the rows of the main companies"
        raise ValueError(f"at most {MOST_PRODUCTS} prices can be fitted together, got {products:,}; {remedy}")
    places = np.flatnonzero(sold.any(0)).tolist()
    rows: list[tuple[float | str, ...]] = []
    for group in [places] if dense else [[place] for place in places]:
        market = _Market(log, costs, group)
        market.solve(seed)
        notes = map("; ".join, market.notes)
        rows += zip(market.owners, market.places, *market.figures.values(), notes, strict=True)
    table = pd.DataFrame(sorted(rows, key=lambda row: row[:2]), columns=["company", "location", *_FIGURES, "note"])
    table["company"] = [log.companies[company] for company in table["company"]]
    table["location"] = [log.locations[place] for place in table["location"]]
    return table.astype({"periods": int})
