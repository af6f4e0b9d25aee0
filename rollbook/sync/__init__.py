"""Weights from the trainer to the explorers. `publishing` is the place to start reading."""

VLLM_BACKEND = "rollbook"


def _register_with_vllm() -> None:
    """vLLM calls this in each of its processes, through the entry point in pyproject.toml."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine(VLLM_BACKEND, "rollbook.sync.into_vllm", "Transfer")
