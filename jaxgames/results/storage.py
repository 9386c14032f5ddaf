"""A sweep's file: netCDF-4, with a group for each dataset, and JSON attributes for what made it."""

import json
import os
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import xarray as xr

from jaxgames.results import archive, trees

KIND, VERSION = "sweep", 1


def _renamed(dataset: xr.Dataset, rename: Any) -> xr.Dataset:
    return dataset.rename({name: rename(name) for name in {*dataset.variables, *dataset.dims} if rename(name) != name})


def write(path: str | os.PathLike[str], datasets: dict[str, Any], actions: Any, info: dict[str, Any]) -> None:
    arrays: list[np.ndarray] = []
    attributes = archive.header(KIND, VERSION) | {
        "info": json.dumps(info),
        "x": json.dumps(trees.encode(actions, arrays)),
    }
    x = xr.Dataset({f"x{k}": ([f"x{k}_{axis}" for axis in range(a.ndim)], a) for k, a in enumerate(arrays)})
    # A metric may be called "loss/0", and netCDF reads a slash as a path.
    groups = {
        name: _renamed(dataset, lambda n: quote(n, safe=""))
        for name, dataset in datasets.items()
        if dataset is not None
    }
    with archive.atomically(path) as temporary:
        xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), "x": x, **groups}).to_netcdf(
            temporary, engine="h5netcdf"
        )


def read(path: str | os.PathLike[str]) -> tuple[dict[str, xr.Dataset], Any, dict[str, Any]]:
    with archive.reading(path, KIND):
        tree = xr.load_datatree(path, engine="h5netcdf")
    archive.check_header(tree.attrs, path, KIND, VERSION)
    datasets = {name: _renamed(group.to_dataset(), unquote) for name, group in tree.children.items()}
    x = datasets.pop("x")
    actions = trees.decode(json.loads(tree.attrs["x"]), [x[f"x{k}"].values for k in range(len(x))])
    return datasets, actions, json.loads(tree.attrs["info"])
