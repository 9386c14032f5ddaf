"""The library's one kind of cache: bounded, safe between threads, and emptied by `clear_caches`."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable

MOST_ENTRIES = 256
MOST_BYTES = 2**28

_caches: list["Cache"] = []


class Cache[Value]:
    """Forgets what was used least recently, once it has too many entries or they hold too many bytes."""

    def __init__(self, most_entries: int = MOST_ENTRIES) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Value, int]] = collections.OrderedDict()
        self._most_entries, self._bytes, self._lock = most_entries, 0, threading.RLock()
        _caches.append(self)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], Value], size: Callable[[Value], int | None] | None = None) -> Value:
        """The value for `key`, from `make()` if there is none. `size` gives its bytes, or None not to keep it."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is not None:
                self._entries[key] = entry
                return entry[0]
        # Outside the lock, so that two threads can compile different programs at once.
        value = make()
        if (weight := size(value) if size else 0) is None or weight > MOST_BYTES:
            return value
        with self._lock:
            if key not in self._entries:
                self._entries[key], self._bytes = (value, weight), self._bytes + weight
            while len(self._entries) > self._most_entries or self._bytes > MOST_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1][1]
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0


def cached[**Arguments, Value](function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Remember the results of a function of hashable arguments."""
    cache = Cache[Value]()

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        return cache.get((*arguments, *keywords.items()), lambda: function(*arguments, **keywords))

    return call


def clear_caches() -> None:
    """Free the traces, compiled programs and equilibria that jaxgames remembers. No result depends on them.

    Example:
        >>> jg.clear_caches()
    """
    for cache in _caches:
        cache.clear()
