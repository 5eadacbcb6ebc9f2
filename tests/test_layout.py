"""The layers import downwards only, and importing Feedline stays light."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
ALLOWED = {"formats": ("feedline.formats",), "iterators": ("feedline.formats", "feedline.iterators")}


def imports_of(path):
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            assert not statement.level, f"{path} has a relative import"
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


@pytest.mark.parametrize("layer", ALLOWED)
def test_a_layer_imports_only_those_below(layer):
    ours = [
        (path.name, name)
        for path in (ROOT / layer).rglob("*.py")
        for name in imports_of(path)
        if name.startswith("feedline")
    ]
    assert ours
    assert [(file, name) for file, name in ours if not name.startswith(ALLOWED[layer])] == []


def test_importing_loads_nothing_heavy_and_uses_the_native_kernels(run_python):
    script = """
        import sys, feedline
        print(feedline.formats.kernels.NATIVE, *{name.partition(".")[0] for name in sys.modules})
    """
    native, *modules = run_python(script, env={"FEEDLINE_KERNELS": ""}).stdout.split()
    assert native == "True"
    assert not {"pyarrow", "torch", "tensorflow", "pandas", "PIL", "ray", "cloudpickle", "google"} & set(modules)
