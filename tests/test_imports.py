"""The modules import each other in one direction, and reach into PyTorch in one place."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest
import torch

import ringloom


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("ringloom", exclude_type_checking_imports=True, cache_dir=None)
    graph.remove_import(importer="ringloom.ir.program", imported="ringloom.backend.running.interpreter")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 300


def private_torch_names(source):
    """Private modules and members of PyTorch that the source imports, reads, or spells in a string."""
    owners = (torch, torch.utils, torch.Tensor, torch.nn.Module(), torch.nn.modules.batchnorm, torch.fx.Graph())
    members = {name for owner in (*owners, torch.ops.aten.add.Tensor) for name in dir(owner)}
    members -= {"_name", *re.findall(r"(?:def |self\.)(_\w+)", source)}  # xDSL's, and the file's own
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(module, names):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Constant(str(text)):
                paths = [text]
            case ast.Attribute(_, name) if name in members:
                paths = [f"torch.{name}"]
            case ast.Attribute():
                paths = [ast.unparse(node)]
            case _:
                paths = []
        yield from (path for path in paths if re.match(r"torch(\.\w+)*\._[^_]", path))


@pytest.mark.parametrize(
    "source",
    ["import torch._C", "from torch.utils import _pytree", "x._version", "op._schema", "torch.fx._x", "f('torch._C')"],
)
def test_a_private_name_is_noticed(source):
    assert any(private_torch_names(source))


def test_one_module_has_every_private_name_of_pytorch():
    root = Path(ringloom.__file__).parent
    found = {path for path in root.rglob("*.py") if any(private_torch_names(path.read_text()))}
    assert found == {root / "support" / "torch_private.py"}


def test_windows_gets_a_clear_message():
    code = "import os, pathlib, shutil; os.name = 'nt'; del os.register_at_fork; import ringloom"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stderr.splitlines()[-1].startswith("ImportError: ringloom runs on Linux")
