"""Write the pages under docs/reference from the docstrings: `make reference`.

The pages are plain Markdown and are committed, so that they can be read without building the site.
"""

import doctest
import enum
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import jaxgames as jg

FOLDER = Path(__file__).parent / "reference"
# Each page's title, and the parts of the package whose public names it has.
PAGES = {
    "games": ("Games, distributions and sets", "problem"),
    "methods": ("Methods and schedules", "algorithms"),
    "running": ("Runs, sweeps and results", "run sweeps results tracing"),
    "equilibria": ("Equilibria and theory", "equilibria theory"),
    "ready-made": ("Ready-made games", "games"),
    "data": ("Data", "data"),
    "figures": ("Figures", "plot"),
}
# Most methods of a game serve the library itself.
ONLY_THESE_MEMBERS = {"Game": ("replace", "players", "project", "map", "map_actions", "map_numbers")}
PREAMBLE = """<!-- Written by `make reference` from the docstrings. Change those, and not this file. -->

# {title}

The examples assume `import jax, jax.numpy as jnp, numpy as np, jaxgames as jg`.
"""


def public(module: ModuleType = jg, prefix: str = "jg") -> dict[str, object]:
    """Every public function and class, under the first name by which it can be reached."""
    values = {f"{prefix}.{name}": getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    found = {name: value for name, value in values.items() if callable(value)}
    for name, value in values.items():
        if inspect.ismodule(value):
            found |= {inner: each for inner, each in public(value, name).items() if each not in found.values()}
    return found


def members(owner: object) -> dict[str, object]:
    """The documented methods and properties that a class defines itself."""
    kinds = property, functools.cached_property, classmethod, staticmethod, type(members)
    own = vars(owner) if inspect.isclass(owner) else {}
    return {
        name: getattr(owner, name)
        for name in ONLY_THESE_MEMBERS.get(getattr(owner, "__name__", ""), own)
        if not name.startswith("_") and isinstance(own[name], kinds) and own[name].__doc__
    }


def _signature(name: str, value: object) -> str:
    """Without annotations, which at run time say little more than `Any`."""
    is_called = callable(value) and not (inspect.isclass(value) and issubclass(value, (enum.Enum, BaseException)))
    if not is_called or any(own.startswith("_") for own in inspect.signature(value).parameters):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    text = re.sub(r"<\w+ '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature([p for p in parameters if p.name != "self"])))
    return f"```python\n{textwrap.fill(name + text, 100, subsequent_indent='    ')}\n```"


def _prose(text: str) -> str:
    """Stars and angle brackets in a formula are not Markdown."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(
        part if k % 2 else re.sub(r"<(?=\w)", "&lt;", part.replace("*", r"\*")) for k, part in enumerate(parts)
    )


def _blocks(docstring: str) -> Iterator[str]:
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Examples?):\n", docstring, flags=re.MULTILINE)
    yield from _paragraphs(text)
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        body, *after = re.split(r"\n(?=\S)", section, maxsplit=1)
        body = textwrap.dedent(body).strip()
        if title.startswith("Example"):
            for is_code, part in ((part.startswith(">>>"), part) for part in body.split("\n\n")):
                yield f"```pycon\n{part}\n```" if is_code else _prose(part)
        else:
            items = (" ".join(item.split()) for item in re.split(r"\n(?=\S)", body))
            yield f"**{'Arguments' if title == 'Args' else title}**"
            bullets = (_prose(re.sub(r"^([*\w, ]+?):", r"`\1`:", item)) for item in items)
            yield "\n".join(textwrap.fill(item, 120, initial_indent="- ", subsequent_indent="  ") for item in bullets)
        yield from _paragraphs("".join(after))


def _paragraphs(text: str) -> Iterator[str]:
    for paragraph in filter(str.strip, text.split("\n\n")):
        is_formula = paragraph.startswith(("    ", ">>>"))
        yield f"```text\n{textwrap.dedent(paragraph).strip()}\n```" if is_formula else _prose(paragraph.strip())


def _entry(name: str, value: object, level: int = 2) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    yield from filter(None, [_signature(name, value)])
    yield from _blocks(inspect.cleandoc(value.__doc__ or "") + "\n")
    for member, each in members(value).items():
        yield from _entry(f"{name.rpartition('.')[2]}.{member}", each, level + 1)


def examples(name: str, value: object) -> list[doctest.DocTest]:
    """Those of a public name's docstring, and then of its members'."""
    docstrings = {name: value.__doc__, **{f"{name}.{member}": each.__doc__ for member, each in members(value).items()}}
    return [doctest.DocTestParser().get_doctest(text or "", {}, own, None, 0) for own, text in docstrings.items()]


def pages() -> dict[Path, str]:
    page_of = {part: page for page, (_, parts) in PAGES.items() for part in parts.split()}
    found = {page: [PREAMBLE.format(title=title).strip()] for page, (title, _) in PAGES.items()}
    for name, value in public().items():
        found[page_of[value.__module__.split(".")[1]]] += _entry(name, value)
    return {FOLDER / f"{page}.md": "\n\n".join(blocks) + "\n" for page, blocks in found.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
