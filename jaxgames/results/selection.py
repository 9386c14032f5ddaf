"""From the values of a grid to their positions."""

import numpy as np
import xarray as xr

from jaxgames.types import Numbers

# One value of an axis: a number or a string.
type Label = float | str
# One position drops the axis, a list keeps it, and a DataArray picks one for each of its own entries.
type Positions = int | list[int] | xr.DataArray


def find(labels: np.ndarray, label: Label) -> int | None:
    """Where the label is among those of an axis. Floats match within rounding."""
    if labels.dtype.kind in "iuf" and isinstance(label, (int, float)):
        position = int(np.argmin(np.where(labels == label, 0, np.abs(labels - label))))
        if labels[position] == label or (labels.dtype.kind == "f" and np.isclose(labels[position], label, 1e-5, 0)):
            return position
    elif label in labels.tolist():
        return int(labels.tolist().index(label))
    return None


def positions(name: str, labels: np.ndarray, wanted: Numbers) -> Positions:
    """The positions of one label, a sequence of them, or a DataArray of them."""
    found = []
    for label in np.ravel(wanted).tolist():
        if (position := find(labels, label)) is None:
            raise ValueError(f"{name} must be one of the grid's values ({shown(labels)}), got {label!r}")
        found.append(position)
    if isinstance(wanted, xr.DataArray) and wanted.ndim:
        # Coordinates such as the step at which a choice was made would clash with the result's own.
        return wanted.reset_coords(drop=True).copy(data=np.reshape(found, wanted.shape))
    if np.ndim(wanted) > 1 or not found:
        raise ValueError(f"{name} must be a value, a non-empty list or a DataArray, got shape {np.shape(wanted)}")
    return found if np.ndim(wanted) else found[0]


def shown(labels: np.ndarray) -> str:
    return ", ".join(f"{value:.6g}" if isinstance(value, float) else repr(value) for value in labels.tolist())
