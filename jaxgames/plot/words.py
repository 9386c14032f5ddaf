"""The words on a figure. A user's names stay plain text."""

from collections.abc import Iterable, Mapping

from jaxgames.results.ranking import DISTANCE
from jaxgames.results.sweep import Sweep

_POINTS = {"nash": "Nash", "stable_point": "the stable point"}


def text(name: object, digits: int = 3) -> str:
    """matplotlib would read a pair of dollar signs as mathematics."""
    return (f"{name:.{digits}g}" if isinstance(name, float) else str(name)).replace("$", r"\$")


def texts(labels: Iterable[object]) -> list[str]:
    """With as many digits as it takes to tell the labels apart."""
    labels = list(labels)
    each = ([text(label, digits) for label in labels] for digits in range(3, 18))
    return next(found for found in each if len(set(found)) == len(set(labels)))


def spoken(name: object) -> str:
    return text(str(name).replace("_", " "))


def named[Item](results: Item | Mapping[str, Item]) -> dict[str, Item]:
    if not isinstance(results, Mapping):
        return {"": results}
    if not results:
        raise ValueError("there must be at least one result to draw, got an empty dict")
    return dict(zip(texts(results), results.values(), strict=True))


def is_difference(results: Iterable[object]) -> bool:
    return any(isinstance(result, Sweep) and result.info.get("difference", False) for result in results)


def metric_label(metric: str, results: Iterable[object]) -> str:
    if is_difference(results := list(results)):
        return f"difference in {spoken(metric)}"
    references = {result.reference for result in results if isinstance(result, Sweep)} - {None}
    if metric != DISTANCE or not references:
        return spoken(metric)
    if len(references) > 1 or " and " in str(*references):
        return "squared distance to each method's own target"
    point = _POINTS.get(str(*references))
    return f"squared distance to {point}" if point else "squared distance"
