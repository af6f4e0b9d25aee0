"""The fork server of tests/project.py imports this module. Whatever is done here, no forked process has to do again.

Nothing here may compute with torch, because a fork can use neither its parent's OpenMP threads nor its CUDA context.
"""

import contextlib
import gc
import importlib

MODULES = [
    "tests.project",
    "rollbook.launcher.replay",
    "rollbook.launcher.worker_main",
    "rollbook.explorer.loop",
    "rollbook.explorer.server",
    "rollbook.engines.torch.engine",
    "rollbook.policy.pretrained",
    "rollbook.trainer.loop",
    "rollbook.trainer.fsdp",
    "rollbook.buffer.storages.file",
    "rollbook.buffer.storages.postgres",
    "alembic.command",
    "alembic.config",
    "hypothesis",
    "pandas",  # PyArrow imports it when the `file` storage first writes.
    "peft",
    "pytest",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.modeling_auto",
]

gc.disable()
for module in MODULES:
    with contextlib.suppress(ImportError):  # Not every environment has the extras.
        importlib.import_module(module)

# The first model that transformers loads makes it compile the patterns for the weights of every architecture.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

gc.freeze()  # Otherwise each collection in a fork would touch, and so copy, everything that has been imported.
gc.enable()
