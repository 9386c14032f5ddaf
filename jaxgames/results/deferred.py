"""Parts of a result that are worked out when they are first read, so that a sweep does not wait for them."""

from collections.abc import Callable

import xarray as xr


class Deferred:
    """A Dataset, or the function that will make it."""

    def __init__(self, source: xr.Dataset | Callable[[], xr.Dataset]) -> None:
        self._source = source

    def get(self) -> xr.Dataset:
        if not isinstance(source := self._source, xr.Dataset):
            # This also lets go of the games that the function holds.
            source = self._source = source()
        return source

    def then(self, change: Callable[[xr.Dataset], xr.Dataset]) -> "Deferred":
        return Deferred(lambda: change(self.get()))

    def __reduce__(self) -> tuple[type, tuple[xr.Dataset]]:
        return Deferred, (self.get(),)
