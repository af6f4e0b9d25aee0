"""Detect edits to the user's plugin code between two starts of a run."""

import ast
import hashlib
import importlib.util
import logging
from collections.abc import Iterator
from pathlib import Path

from rollbook import plugins
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.coordinator import code_edits, run_state
from rollbook.data.task_sampler import RunDatasets

log = logging.getLogger("rollbook")


def record_edits(config: Config, role: str, datasets: RunDatasets | None, storage: Storage) -> None:
    """Store a hash of the code of each component that this worker runs, and warn about those that have changed."""
    digests: dict[str, str] = {}
    for kind, spec in _components(config, role, datasets):
        if files := sorted({file for source in _source_files(spec) for file in with_imports(source)}):
            plugins.check(kind, spec)  # This imports the code now, so the version that is hashed is the one that runs.
            function = plugins.split(kind, spec)[1].get("function")
            label = plugins.label("function", function) if isinstance(function, str) and ":" in function else None
            name = f"{kind}/{label or plugins.label(kind, spec)}"
            contents = sorted(file.read_bytes().replace(b"\r\n", b"\n") for file in files)
            digests[name] = hashlib.sha256(repr([digests.get(name), contents]).encode()).hexdigest()[:12]
    for name in storage.write(code_edits.record_digests, digests):
        step = storage.read(run_state.last_step)
        log.warning(
            f"The code of the {name.replace('/', ' ', 1)} has been edited since this run last started. "
            f"The new code applies after step {step}; stored groups stay as they are. "
            f"The metric {code_edits.METRIC}{name} marks the first step that it affects."
        )


def digest_file(plugin: Path, name: str) -> Path:
    """Return the file that stands for the source code of an object that `rollbook.train` has pickled."""
    return plugin.with_name(f"{plugin.stem}.{name}.digest")


def _components(config: Config, role: str, datasets: RunDatasets | None) -> Iterator[tuple[str, plugins.Spec]]:
    """Yield the kind and the spec of each distinct component that this worker runs."""
    has_explorer = config.purpose == "rollouts" and config.train_sets()
    kinds = ("sampler", "workflow", "reward") if role == "explorer" else ("algorithm", "strategy")
    runs_operators = role == "explorer" or not has_explorer
    seen = []
    for kind, spec in config.components():
        if (kind in kinds or (kind == "operator" and runs_operators)) and (kind, spec) not in seen:
            seen.append((kind, spec))
            yield kind, spec
    if role == "explorer" and datasets:
        named_by_rows = {
            name for dataset in datasets if dataset.settings.workflow_key for name in dataset.row_workflows
        }
        yield from (("workflow", name) for name in sorted(named_by_rows))


def _source_files(value: object) -> Iterator[Path]:
    """Yield the source files of a component, and of the tools, environments and functions among its options."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            is_text = isinstance(item, str) and isinstance(key, str) and key not in ("name", "function", "env")
            if not is_text or ".py:" in item:
                yield from _source_files(item)
    elif isinstance(value, str):
        source, _, name = value.rpartition(":")
        if not name.isidentifier():
            return
        if source.endswith(".py"):
            digest = digest_file(Path(source), name)
            yield digest if digest.exists() else plugins.on_this_machine(source)
        elif all(map(str.isidentifier, source.split("."))) and source.partition(".")[0] != "rollbook":
            try:
                module = importlib.util.find_spec(source)
            except (ImportError, ValueError):  # The text only looks like a module's name.
                return
            if module and module.origin and module.origin.endswith(".py"):
                yield Path(module.origin)


def with_imports(source: Path) -> set[Path]:
    """Return a file and the project files that it imports, directly or not. Installed libraries are left out."""
    root = source.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    roots = {source.parent, root}
    files = set()
    pending = [source]
    while pending:
        if (file := pending.pop()) in files or not file.is_file():
            continue
        files.add(file)
        for level, module in _imports(file):
            if module.partition(".")[0] == "rollbook":
                continue
            for folder in file.parents[level - 1 : level] if level else roots:
                for part in filter(None, module.split(".")):
                    pending += [folder / f"{part}.py", folder / part / "__init__.py"]
                    folder /= part
    return files


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    """Yield the number of leading dots and the dotted name of each import in a file."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # Importing the file will report the error.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
