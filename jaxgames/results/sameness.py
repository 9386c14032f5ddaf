"""Whether sweeps are parts of one piece of work, judged by their settings and by the fingerprints of their cells.

A cell's fingerprint has a row of digests for each of its game, algorithm, step and metrics: first of the code, then of
each array. `sweeps/fingerprints.py` makes them.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import xarray as xr

from jaxgames.problem import checks
from jaxgames.results.sweep import Sweep

# The graphs of a run share their inputs, so a change in one of these shows in both.
_NAMES = dict.fromkeys(["step", "metrics"], "method, optimiser or metric")
# A reference that is computed may differ in its last digits from one machine to the next.
_REFERENCE_TOLERANCE = 1e-5


def _refusal(difference: str, detail: str) -> ValueError:
    return ValueError(f"merge takes sweeps of the same work, got one with another {difference}{detail}")


def _settings(result: Sweep) -> dict[str, object]:
    own_dims = {name: dict(values.sizes) for name, values in result.mean.data_vars.items()}
    return {
        "key": result.info["key"],
        "budget": {unit: result.info[unit] for unit in ("steps", "observations") if unit in result.info},
        "record": result.mean[result.along].values.tolist(),
        "precision": result.info["precision"],
        "set of axes": sorted(result.axes),
        "selected value (to merge along its axis, select with a list)": {
            name: values.item() for name, values in result.status.coords.items() if not values.ndim
        },
        "kind of reference": result.reference if result.reference in (None, "given", "function") else "auto",
        "set of metrics": {
            name: {dim: n for dim, n in sizes.items() if dim not in (*result.axes, result.along)}
            for name, sizes in own_dims.items()
        },
        "player": result.mean["player"].values.tolist()
        if "player" in set(result.mean.coords) - {*result.axes}
        else None,
    }


def check_settings(parts: Sequence[Sweep]) -> None:
    first = _settings(parts[0])
    for part in parts[1:]:
        for name, value in _settings(part).items():
            if value != first[name]:
                raise _refusal(name, f": {checks.describe(first[name])} and {checks.describe(value)}")


def _differing(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        limit = _REFERENCE_TOLERANCE * np.abs(a).max(-1, keepdims=True)
        return (np.abs(a - b) > limit) | (np.isnan(a) != np.isnan(b))
    return a != b


def padded(works: Sequence[xr.Dataset]) -> list[xr.Dataset]:
    """Fingerprints with rows of equal length."""
    widths = {dim: max(work.sizes[dim] for work in works) for dim in works[0].dims if str(dim).endswith(" part")}

    def pad(values: xr.DataArray) -> xr.DataArray:
        missing = {dim: (0, widths[dim] - size) for dim, size in values.sizes.items() if dim in widths}
        return values.pad(missing, constant_values=0)

    return [xr.Dataset({name: pad(values) for name, values in work.data_vars.items()}) for work in works]


def check_work(parts: Sequence[Sweep], axis: str | None) -> None:
    """Raise if the parts' cells differ in more than their seeds, or than their place on `axis` accounts for.

    A new value on an axis changes some numbers of a cell. What stays the same along that axis within the parts must
    also be the same between them.
    """
    info = parts[0].info
    is_named = axis is not None and parts[0].status[axis].dtype.kind not in "iuf"
    if any("work" not in part._notes for part in parts):
        if not is_named and len({tuple(part.info["algorithm"]) for part in parts}) > 1:
            raise _refusal("algorithm", "")
        warnings.warn(
            "a sweep saved by jaxgames 0.1.0 does not record its game and method, so merge cannot check that they are "
            "the same",
            stacklevel=4,
        )
        return
    works = padded([part._notes["work"].get() for part in parts])
    for name in ("game", "algorithm", "reference", "step", "metrics"):
        if name == "step" and len({int(work["step form"].max()) for work in works}) > 1:
            continue  # The plain back end writes the same step in another way, and so did release 0.1.0.
        digests = [work[f"{name} digests"] for work in works]
        rows = [each.transpose(axis, ...).values if axis else each.values[None] for each in digests]
        unexplained = np.any([_differing(rows[0][0], own[0]) for own in rows], 0)
        if axis is not None:
            unexplained &= ~np.any([_differing(own[:1], own).any(0) for own in rows], 0)
            can_change = axis in info["game_axes"] or name not in ("game", "reference")
            if can_change and (is_named or max(map(len, rows)) == 1):
                # No part shows what this axis changes. A name or a count may change anything, and a float any number.
                is_float = parts[0].status[axis].dtype.kind == "f"
                is_code = (np.arange(unexplained.shape[-1]) == 0) & (name != "reference")
                is_same_method = is_named or len({tuple(part.info["algorithm"]) for part in parts}) == 1
                unexplained &= is_code & (is_float or not is_same_method)
        if unexplained.any():
            versions = sorted({part.info["jax"] for part in parts})
            hint = f" (JAX {' and '.join(versions)} may trace the same code differently)" * (len(versions) > 1)
            raise _refusal(_NAMES.get(name, name), f"{hint}; if you know that it is the same, pass check=False")
