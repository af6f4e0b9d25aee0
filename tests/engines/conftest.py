import pytest

from tests.engines import rig as rigs

FORMS = ["torch", *(pytest.param(name, marks=pytest.mark.vllm) for name in ("vllm", "server"))]


@pytest.fixture(scope="session", autouse=True)
def unbound_threads():
    """Without this, vLLM's CPU build demands a separate core for each of its processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return rigs.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(model, tmp_path_factory):
    """Start a server with two tensor-parallel workers, on the implementation that newer vLLM uses for Llama."""
    log = tmp_path_factory.mktemp("server") / "log"
    with rigs.server(
        rigs.config_for(model, "vllm"), log, "--tensor-parallel-size=2", "--model-impl=transformers"
    ) as running:
        yield running


@pytest.fixture(scope="module", params=FORMS)
def rig(request, model):
    engine = {"torch": "torch", "vllm": {"name": "vllm", "arguments": rigs.ARGUMENTS}}.get(request.param)
    with rigs.Rig(
        rigs.config_for(model, engine or {"name": "vllm", "url": request.getfixturevalue("server").url})
    ) as running_rig:
        yield running_rig
