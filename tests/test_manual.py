"""The notebooks run, and so does every Python example of the README and the docs."""

import doctest
import re
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest

import jaxgames as jg

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(path.read_text())]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbclient.execute(nbformat.read(path, as_version=4), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_the_examples_of_a_page_run_in_order(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLE.findall(path.read_text())), str(path), "exec"), {})


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    modules = jg, jg.sets, jg.schedules, jg.theory, jg.games, jg.plot, jg.data
    assert [name for module in modules for name in module.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_the_example_of_every_method_holds():
    methods = [getattr(jg, name) for name in jg.__all__ if ">>>" in (getattr(jg, name).__doc__ or "")]
    runner = doctest.DocTestRunner()
    for method in methods:
        runner.run(
            doctest.DocTestParser().get_doctest(method.__doc__, {"jg": jg, "jax": jax}, method.__name__, None, 0)
        )
    assert (len(methods), runner.failures) == (8, 0)
