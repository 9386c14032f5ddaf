"""How much memory there is, and refusing a sweep that needs more."""

from collections.abc import Sequence

import jax

from jaxgames.sweeps import cgroups

# For planning tiles on an accelerator that does not report its memory.
ASSUMED_DEVICE_BYTES = 2**32
# Asking the system takes a tenth of a millisecond, which a small sweep would notice.
_ALWAYS_FITS = 2**24


def device_bytes(devices: Sequence[jax.Device]) -> int | None:
    """The least memory of any of these accelerators, or None if one does not say."""
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in devices]
    return min(filter(None, limits)) if all(limits) else None


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def refuse_if_too_large(needs: dict[str, int], available: float, where: str) -> None:
    """`needs` maps what to change to the bytes that it costs."""
    if sum(needs.values()) > available:
        advice = max(needs, key=lambda name: needs[name])
        raise MemoryError(
            f"this sweep needs {_size(sum(needs.values()))} of {where} memory and {_size(available)} is available; "
            f"{_size(needs[advice])} of it goes to {advice}"
        )


def check_host(needs: dict[str, int]) -> None:
    """`refuse_if_too_large`, for the memory that the host has free and lets this process use."""
    if sum(needs.values()) > _ALWAYS_FITS:
        import psutil

        refuse_if_too_large(needs, min(psutil.virtual_memory().available, cgroups.free_bytes()), "host")
