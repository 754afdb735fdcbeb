"""Imports point downward only, and heavy libraries load only when needed."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import offpolicy_nb as op

PACKAGE = Path(op.__file__).parent
LAYERS = [
    "core",
    "data",
    "engine",
    "evaluation",
    "learning",
    "workflow",
    "experiments",
    "cli",
]


def imported_layers(source, package):
    """The layers that a module imports, inside its functions too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    ours = {name.split(".")[1] for name in names if name.startswith("offpolicy_nb.")}
    return {op._HOMES.get(name, name).split(".")[0] for name in ours} - {"__version__"}


def test_the_check_sees_every_form_of_import():
    source = "from ..cli import main\ndef f():\n  from offpolicy_nb import learn"
    assert imported_layers(source, "offpolicy_nb.core") == {"cli", "workflow"}


def test_imports_point_downward():
    for path in PACKAGE.glob("*/**/*.py"):
        parts = path.relative_to(PACKAGE.parent).parent.parts
        allowed = LAYERS[: LAYERS.index(parts[1]) + 1]
        assert imported_layers(path.read_text(), ".".join(parts)) <= set(allowed), path


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )


def test_evaluating_arrays_loads_no_heavy_library():
    loaded = loaded_by(
        "import offpolicy_nb as op\n"
        "op.evaluate(op.Log(None, [0, 1] * 20, [0, 1, 1, 1] * 10, 0.5), 1)"
    )
    assert "numpy" in loaded
    assert not loaded & {"torch", "matplotlib", "duckdb", "nbdev", "fastcore"}


@pytest.mark.parametrize("name", op.__all__)
def test_public_names_load(name):
    assert getattr(op, name).__name__ == name
