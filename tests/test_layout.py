"""Rules about the source that no single change would notice breaking."""

import ast
import re
from pathlib import Path

import jaxgames as jg
from jaxgames.problem import distributions, location

ROOT = Path(jg.__file__).parent
SOURCES = {path.relative_to(ROOT): path.read_text() for path in ROOT.rglob("*.py")}
# Each part, and those that it may import besides `types` and `version`.
BELOW = {
    "tracing": "",
    "compiler": "tracing",
    "problem": "tracing",
    "equilibria": "problem tracing",
    "algorithms": "equilibria problem tracing",
    "results": "problem tracing",
    "theory": "algorithms equilibria problem tracing",
    "run": "algorithms compiler equilibria problem results tracing",
    "sweeps": "algorithms compiler equilibria problem results run tracing",
    "data": "problem tracing",
    # The ready-made games are written with the public names, as a user's are.
    "games": "public checks",
    "plot": "equilibria games problem results tracing",
    "cli": "public data games plot problem results sweeps",
}


def imports():
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path, name in imports():
        own, (package, *rest) = path.parts[0].removesuffix(".py"), name.split(".")
        if package == "jaxgames" and not own.startswith("__"):
            allowed = [own, "types", "version", *BELOW[own].split()]
            wrong += [f"{path}: {name}"] * ((rest or ["public"])[0] not in allowed)
    assert wrong == []


def test_the_compiler_has_one_door_and_only_it_and_tracing_handle_graphs():
    outside = [(path, name) for path, name in imports() if path.parts[0] != "compiler"]
    assert [each for each in outside if re.match(r"jaxgames\.compiler\.\w+\.", each[1])] == []
    graphs = r"jaxgames\.tracing\.(graph|flow|primitives)|jax\.extend"
    assert [each for each in outside if each[0].parts[0] != "tracing" and re.match(graphs, each[1])] == []


def test_nothing_private_is_imported_and_there_is_one_kind_of_cache():
    assert [each for each in imports() if re.match(r"(jax|jaxlib|optax)\..*\b_", each[1])] == []
    assert [
        path for path, source in SOURCES.items() if re.search(r"lru_cache|functools\.cache\b|WeakKey", source)
    ] == []


def test_no_file_tests_the_type_of_a_distribution_or_set_that_it_does_not_define():
    concrete = {
        name: Path(module.__file__).relative_to(ROOT)
        for module in (distributions, location, jg.sets)
        for name, kind in vars(module).items()
        if isinstance(kind, type) and kind.__module__ == module.__name__ and name not in ("Distribution", "Set")
    }
    assert {"Box", "BlackBox", "Empirical"} < concrete.keys()
    tests = [
        (path, name)
        for path, source in SOURCES.items()
        for call in ast.walk(ast.parse(source))
        if isinstance(call, ast.Call) and re.search(r"(isinstance|issubclass|\.instance)$", ast.unparse(call.func))
        for argument in call.args[1:]
        for node in ast.walk(argument)
        if (name := getattr(node, "id", getattr(node, "attr", None))) in concrete and concrete[name] != path
    ]
    assert tests == []


def test_any_is_rare():
    text = "".join(SOURCES.values())
    assert len(re.findall(r"\bAny\b", text)) < 0.03 * text.count("\n")
