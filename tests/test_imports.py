"""The modules import each other in one direction, but for the circle that docs/architecture.md names."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("ringloom", exclude_type_checking_imports=True, cache_dir=None)
    graph.remove_import(importer="ringloom.ir.program", imported="ringloom.backend.running.interpreter")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 300
