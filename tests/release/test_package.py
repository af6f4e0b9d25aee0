"""Rollbook works outside its checkout, when it is installed from a built wheel or from a git URL.

Each installation is a new environment that borrows its dependencies from the one that runs the tests. `make
test-lowest` runs this file where only the declared dependencies exist.
"""

import ast
import json
import os
import re
import site
import sys
import tomllib
import venv
import zipfile
from importlib import metadata

import pytest

import rollbook
from tests.manual import blocks
from tests.release.tools import ROOT, pip, run

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These are imported only where something else has brought them: a notebook, and a CUDA build of torch.
PROVIDED = {"IPython", "triton"}
DISTRIBUTION_OF = {"PIL": "pillow", "yaml": "pyyaml"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel is built from the sdist, so a file that either of them lacks is missed."""
    folder = tmp_path_factory.mktemp("dist")
    pip("install", "--no-compile", "--target", folder / "backend", *PYPROJECT["build-system"]["requires"])
    backend = {"env": os.environ | {"PYTHONPATH": str(folder / "backend")}}
    run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=ROOT, **backend)
    sdist = folder / f"rollbook-{rollbook.__version__}.tar.gz"
    pip_wheel = ("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", folder)
    run(sys.executable, *pip_wheel, sdist, **backend)
    return folder / f"rollbook-{rollbook.__version__}-py3-none-any.whl"


@pytest.fixture(scope="module", params=["wheel", "git"])
def environment(request, tmp_path_factory):
    """The folder of an environment with Rollbook installed. From git, that is the last commit."""
    git_url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Some releases of pip insist on a host.
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"rollbook @ {git_url}"
    folder = tmp_path_factory.mktemp(request.param)
    venv.create(folder, symlinks=True)
    pip("--python", folder / "bin/python", "install", "--no-deps", "--no-compile", source)
    # Python does not read the .pth files of a borrowed folder, so an editable installation stays out of sight.
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return folder


def normalized(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("-", "_")


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_package_that_the_source_imports_is_declared():
    project = PYPROJECT["project"]
    extras = [name for extra, names in project["optional-dependencies"].items() if extra != "dev" for name in names]
    imported = {name for path in (ROOT / "rollbook").rglob("*.py") for name in imported_packages(path)}
    needed = {DISTRIBUTION_OF.get(name, name) for name in imported - sys.stdlib_module_names - PROVIDED - {"rollbook"}}
    assert "torch" in needed
    assert needed - set(map(normalized, project["dependencies"] + extras)) == set()


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == rollbook.__version__


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path for path in (ROOT / "rollbook").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert packed >= {
        "rollbook/py.typed",
        "rollbook/analysis/viewer/static/index.html",
        "rollbook/buffer/migrations/versions/format_2.py",
        "rollbook/cli/starter_files/config.yaml",
        "rollbook/sandbox/guest/checker.py",
    }


@pytest.mark.slow
def test_the_starter_project_trains(environment, tiny_model, tmp_path):
    def command(*arguments):
        return run(environment / "bin/rollbook", *arguments, cwd=tmp_path)

    [installed] = environment.glob("lib/python*/site-packages/rollbook-*.dist-info")
    assert command("--version") == f"rollbook {metadata.Distribution.at(installed).version}\n"
    command("init", "mine")
    command("run", "mine/config.yaml", f"model.path={tiny_model}", "trainer.steps=2")
    steps = command("sql", "runs/mine", "SELECT DISTINCT step FROM training_log ORDER BY 1", "--format", "json")
    assert json.loads(steps) == [{"step": 1}, {"step": 2}]
    assert (tmp_path / "runs/mine/model/model.safetensors").is_file()


@pytest.mark.slow
def test_the_python_example_trains(environment, tiny_model, tmp_path):
    [example] = [block for block in blocks("README.md", "python") if "rollbook.train(" in block]
    assert MODEL in example and '"steps": 30' in example
    report = "import json\nprint(json.dumps([rollbook.__file__, run.status()['step'], str(run.model_dir)]))"
    script = example.replace(MODEL, str(tiny_model)).replace('"steps": 30', '"steps": 2') + report
    (tmp_path / "example.py").write_text(script)
    printed = run(environment / "bin/python", "example.py", cwd=tmp_path)
    imported_from, step, model_dir = json.loads(printed.splitlines()[-1])
    assert imported_from.startswith(str(environment))
    assert step == 2 and (tmp_path / model_dir / "model.safetensors").is_file()
