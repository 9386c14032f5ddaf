"""A sweep's file: netCDF-4, with a group for each dataset, and JSON attributes for what made it."""

import json
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxgames.results import archive, trees
from jaxgames.types import JointAction

KIND, VERSION = "sweep", 1


def widened(values: xr.DataArray) -> xr.DataArray:
    """With float32 in place of a shorter float, which netCDF cannot hold and pandas cannot always compute with."""
    return values.astype(np.float32) if trees.is_short_float(values.dtype) else values


def _renamed(dataset: xr.Dataset, rename: Callable[[str], str]) -> xr.Dataset:
    names = map(str, {*dataset.variables, *dataset.dims})
    return dataset.rename({name: rename(name) for name in names if rename(name) != name})


def _for_netcdf(dataset: xr.Dataset) -> xr.Dataset:
    short = {name: values for name, values in dataset.data_vars.items() if trees.is_short_float(values.dtype)}
    dataset = dataset.assign({name: widened(v).assign_attrs(precision=v.dtype.name) for name, v in short.items()})
    # A metric may be called "loss/0", and netCDF reads a slash as a path.
    return _renamed(dataset, lambda name: quote(name, safe="")).drop_encoding()


def _from_netcdf(dataset: xr.Dataset) -> xr.Dataset:
    short = {name: values for name, values in dataset.data_vars.items() if "precision" in values.attrs}
    dataset = dataset.assign(
        {name: v.astype(jnp.dtype(v.attrs["precision"]), keep_attrs=False) for name, v in short.items()}
    )
    return _renamed(dataset, unquote)


def write(
    path: str | os.PathLike[str], datasets: dict[str, xr.Dataset], actions: list[JointAction], info: dict[str, Any]
) -> None:
    arrays: list[np.ndarray] = []
    attributes = archive.header(KIND, VERSION) | {
        "info": json.dumps(info),
        "x": json.dumps(trees.encode(actions, arrays)),
    }
    x = xr.Dataset({f"x{k}": ([f"x{k}_{axis}" for axis in range(a.ndim)], a) for k, a in enumerate(arrays)})
    groups = {name: _for_netcdf(dataset) for name, dataset in datasets.items()}
    # HDF5 crashes the interpreter when a write fails, so it writes to memory, and Python writes the file.
    content = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), "x": x, **groups}).to_netcdf(engine="h5netcdf")
    with archive.atomically(path) as temporary:
        temporary.write_bytes(content)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, xr.Dataset], list[JointAction], dict[str, Any]]:
    with archive.reading(path, KIND) as file:
        tree = xr.load_datatree(file, engine="h5netcdf")
    archive.check_header(tree.attrs, path, KIND, VERSION)
    datasets = {name: _from_netcdf(group.to_dataset()) for name, group in tree.children.items()}
    x = datasets.pop("x")
    actions = trees.decode(json.loads(tree.attrs["x"]), [x[f"x{k}"].values for k in range(len(x))])
    return datasets, actions, json.loads(tree.attrs["info"])
