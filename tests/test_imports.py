"""What import-linter's layers cannot check: import cycles inside a package, and what an import drags in."""

import graphlib
import subprocess
import sys

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count too. Imports that only annotations need do not."""
    graph = grimp.build_graph("rollbook", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_reading_a_run_imports_no_training_library():
    script = """
import importlib, pkgutil, sys
for name in ("buffer", "operators", "config", "coordinator", "analysis"):
    package = importlib.import_module(f"rollbook.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"rollbook.{name}."):
        if ".migrations." not in module.name:  # Only Alembic can import those.
            importlib.import_module(module.name)
print(sorted({"torch", "transformers", "vllm", "ray"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
