import numpy as np
import pytest
from scipy.optimize import minimize

import jaxgames as jg
from benchmarks import price_tables
from jaxgames.data import fitted_pricing
from jaxgames.data.market import is_equilibrium, nash_prices


@pytest.mark.parametrize("case", ["independent noise", "noise and prices correlated at 0.8", "instruments"])
def test_intervals_cover_the_truth(case, monkeypatch):
    monkeypatch.setattr(fitted_pricing, "DRAWS", 600)
    for share in price_tables.coverage(300, periods=60, **price_tables.CASES[case]):
        assert 0.9 <= share <= 0.98


def test_a_company_that_cannot_profit_withdraws():
    # With B's demand at zero, p_B = 10 + 0.4 p_A, so A faces 140 − 8.4 p_A and sets that to 10 (p_A − 2).
    market = np.array([[[100.0, -10, 4], [100, 4, -10]]])
    (prices,), (withdrawn,), (found,) = nash_prices(market, np.array([2.0, 20.0]), np.arange(2))
    assert found and withdrawn.tolist() == [False, True] and prices[0] == pytest.approx(160 / 18.4)


def test_prices_that_chase_each_other_upward_have_no_equilibrium():
    assert not nash_prices(np.array([[[10.0, -1, 3], [10, 3, -1]]]), np.ones(2), np.arange(2)).found


@pytest.mark.parametrize("owners", [[0, 1, 2, 3], [0, 0, 1, 1]])
def test_no_company_finds_better_prices(owners):
    generator, owners, withdrawals = np.random.default_rng(0), np.array(owners), 0
    for _ in range(15):
        intercepts, costs = generator.uniform(20, 100, 4), generator.uniform(0, 12, 4)
        slopes = generator.uniform(-1, 2.5, (4, 4)) - 10 * np.eye(4)
        market = np.column_stack([intercepts, slopes])
        (prices,), (withdrawn,), (found,) = nash_prices(market[None], costs, owners)
        assert found and is_equilibrium(market, costs, owners, prices)
        assert withdrawn.all() or not is_equilibrium(market, costs, owners, prices - 1)
        withdrawals += withdrawn.sum()
        for own in (owners == company for company in set(owners)):
            base, effect = intercepts[own] + slopes[own][:, ~own] @ prices[~own], slopes[own][:, own]
            best = minimize(
                lambda p, cost=costs[own], base=base, effect=effect: (cost - p) @ (base + effect @ p),
                np.zeros(own.sum()),
                constraints={"type": "ineq", "fun": lambda p, base=base, effect=effect: base + effect @ p},
                tol=1e-10,
            )
            np.testing.assert_allclose(prices[own], best.x, atol=1e-3)
    assert withdrawals > 5


def test_dense_prices_are_the_nash_equilibrium_of_the_fitted_game():
    generator = np.random.default_rng(0)
    prices = generator.uniform(4, 9, (80, 2, 2))
    demand = 100 - 10 * prices + 3 * prices[:, ::-1] + [2, 0] * prices[..., ::-1] + generator.normal(size=prices.shape)
    table = fitted_pricing.equilibrium_prices(jg.data.PriceLog(prices, demand, ("A", "B"), ("N", "S")), 2, dense=True)
    game = jg.Game(lambda params, i, x, z: (2 - x[i]) @ z, jg.fit_location_family(prices, demand), x0=prices.mean(0))
    np.testing.assert_allclose(table["price"], jg.nash(game).x.ravel(), rtol=1e-4)
    assert ((table["lower"] < table["price"]) & (table["price"] < table["upper"])).all()


def test_a_change_of_units_changes_only_the_units():
    log = price_tables.simulate(0, carry=0.8)
    scaled = jg.data.PriceLog(1e4 * log.prices, 1e-6 * log.demand, log.companies, log.locations)
    plain, other = (fitted_pricing.equilibrium_prices(*pair)[["lower", "upper"]] for pair in ((log, 2), (scaled, 2e4)))
    np.testing.assert_allclose(other, 1e4 * plain, rtol=1e-6)


def test_too_many_prices_are_refused_at_once():
    ones = np.ones((5, 3, 70))
    with pytest.raises(ValueError, match=r"at most 200 prices .* got 210; leave out --dense"):
        fitted_pricing.equilibrium_prices(jg.data.PriceLog(ones, ones, tuple("ABC"), ("",) * 70), 0, dense=True)
