"""Programs written against a release keep working, so a public name may be added but never removed."""

import inspect
from importlib import import_module
from pathlib import Path

import pytest

PACKAGES = ["ringloom", "ringloom.backend", "ringloom.compile", "ringloom.ir", "ringloom.jit"]
RECORDED = (Path(__file__).parent / "public_names.txt").read_text().split()


@pytest.mark.parametrize("package", PACKAGES)
def test_the_exports_are_the_recorded_ones(package):
    recorded = {name for home, _, name in (line.rpartition(".") for line in RECORDED) if home == package}
    assert set(import_module(package).__all__) == recorded


@pytest.mark.parametrize("package", PACKAGES)
def test_each_export_has_a_docstring_of_its_own(package):
    module = import_module(package)
    exports = {name: getattr(module, name) for name in module.__all__}
    defined = {name: value for name, value in exports.items() if inspect.isclass(value) or inspect.isfunction(value)}
    # A dataclass without one gets its signature instead.
    assert [name for name, value in defined.items() if (value.__doc__ or f"{name}(").startswith(f"{name}(")] == []
