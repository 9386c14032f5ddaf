import numpy as np
import pandas as pd
import pytest

import jaxgames as jg
from jaxgames.cli import main
from tests.examples import finish, start_python


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return stopped.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.slow
def test_rideshare_on_a_users_table_keeps_names_as_text(command, tmp_path):
    rows = [f"2024-01-0{day},{firm},$x^$,10,{200 + 20 * day}" for day in (1, 2, 3) for firm in ("=1+1", "B")]
    (tmp_path / "rides.csv").write_text("\n".join(["date,company,location,price,rides", *rows]))
    code, text = command("rideshare --data rides.csv --out out --observations 500 --seeds 8")
    assert code == 0 and "3 recorded days" in text
    revenue, curves = (pd.read_csv(tmp_path / "out" / f"{name}.csv") for name in ("revenue", "convergence"))
    assert revenue["company"].tolist() == ["'=1+1", "B"]
    np.testing.assert_allclose(revenue["nash_surcharge"], 120 / (1 + 36 - 9), rtol=1e-5)
    errors = curves.groupby("method")["squared_distance"]
    assert len(errors) == 3 and (errors.last() < errors.first() / 10).all()
    assert all(
        (tmp_path / "out" / name).read_bytes().startswith(b"\x89PNG") for name in ("revenue.png", "convergence.png")
    )


def test_sweep_on_a_users_game_and_no_overwriting(command, tmp_path):
    source = """import jaxgames as jg
def bowl(target, weight):
    return jg.Game(lambda p, i, x, z: weight * (x[i] - target) ** 2, x0=[0])"""
    (tmp_path / "mine.py").write_text(source)
    line = "sweep mine.py:bowl --set weight=0.5 --grid step_size=log:0.01:1:3 --seeds 2 --steps 2 --out out"
    assert command(f"{line} --grid target=1,2")[0] == 0
    np.testing.assert_allclose(
        jg.load(tmp_path / "out/result.nc").x[:, 1, 0, 0], 2 - 2 * np.array([0.99, 0.9, 0]) ** 2, 1e-5
    )
    assert (tmp_path / "out/heatmap.png").exists()
    code, text = command(f"{line} --set target=3")
    assert code == 1 and "--force" in text and jg.load(tmp_path / "out/result.nc").axes == ("step_size", "target")
    code, text = command(f"{line} --set target=3 --force")
    assert code == 0 and "Best: step_size=1" in text and not (tmp_path / "out/heatmap.png").exists()
    code, text = command(f"{line} --set target=nothing --force")
    assert code == 1 and "mine.py, line 3" in text


def test_fit_finds_the_equilibrium_prices_of_a_simulated_market(command, tmp_path):
    generator = np.random.default_rng(0)
    prices = generator.uniform(3, 9, (200, 2))
    demand = [100, 80] - 10 * prices + 4 * prices[:, ::-1] + generator.normal(0, 3, (200, 2))
    log = {
        "Week": np.repeat(range(200), 2),
        "Company": ["-A", "B"] * 200,
        "Price": prices.ravel(),
        "Demand": demand.ravel(),
    }
    pd.DataFrame(log).sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", sep=";", decimal=",")
    code, text = command("fit log.csv --cost 1 --out out")
    table, truth = pd.read_csv(tmp_path / "out/equilibrium.csv"), np.linalg.solve([[20, -4], [-4, 20]], [110, 90])
    assert code == 0 and "200 periods" in text and table["company"].tolist() == ["'-A", "B"]
    assert np.all((table["lower"] < truth) & (truth < table["upper"]) & (table["upper"] - table["lower"] < 0.4))


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("rideshare --data none.csv", 1, "'none.csv', which is not a file"),
        ("fit none.csv", 1, "not a file"),
        ("sweep chess --out out", 1, "must be one of 'rideshare'"),
        ("sweep none.py:game --out out", 1, "not a file"),
        ("sweep cournot --algorithm magic --out out", 1, "--algorithm"),
        ("sweep cournot --grid step_size --out out", 1, "NAME=VALUE"),
        ("sweep cournot --grid rate=1,2 --out out", 1, "grid name 'rate'"),
        ("sweep cournot --set rate=1 --out out", 1, "a name in --set"),
        ("sweep cournot --grid step_size=log:1:2 --out out", 1, "must look like"),
        ("sweep cournot --algorithm derivative_free --out out", 1, "radius must be given"),
        ("sweep cournot --seeds 0 --out out", 2, "--seeds"),
        ("sweep --help", 0, "Example"),
    ],
)
def test_errors_come_without_tracebacks(command, tmp_path, line, code, message):
    status, text = command(line)
    assert status == code and message in text and "Traceback" not in text
    assert not list(tmp_path.iterdir())


def test_an_unusable_folder_is_found_before_the_work(command, tmp_path, monkeypatch):
    monkeypatch.setattr(jg, "sweep", None)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "file").touch()
    (tmp_path / "taken/result.nc").mkdir(parents=True)
    (tmp_path / "link").symlink_to("file/inside")
    for out in ("file/results", "~/file", "link", "taken", "long" * 100):
        code, text = command(f"sweep cournot --force --out {out}")
        assert code == 1 and "--out" in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "link", "taken"]


def test_importing_is_light_and_changes_nothing():
    code = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import jaxgames
assert not {"matplotlib", "xarray", "pandas"} & sys.modules.keys()
assert before[0] == dict(os.environ) and all(jax.config.values[k] == v for k, v in before[1].items())
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
print(len(jax.devices("cpu")), all(hasattr(jaxgames, name) for name in jaxgames.__all__))
"""
    assert finish(start_python(code)) == "3 True\n"
