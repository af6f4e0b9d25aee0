"""Weights from the trainer to the explorers. `publishing` is the place to start reading."""

# What vLLM is started with. Importing the extension gives each of its workers the backend.
VLLM_BACKEND, VLLM_EXTENSION = "rollbook", "rollbook.sync.into_vllm.Extension"
