"""Which way the weights of a run travel."""

from rollbook import plugins
from rollbook.config import Config
from rollbook.sync import colocation


def choose(config: Config) -> str:
    """`sync.method`, with `auto` resolved."""
    if config.sync.method != "auto":
        return config.sync.method
    can_share = config.purpose == "rollouts" and runs_torch_engine(config) and colocation.share_a_gpu(config)
    return "cuda_ipc" if can_share else "checkpoint"


def runs_torch_engine(config: Config) -> bool:
    return plugins.split("engine", config.explorer.engine)[0] == "torch"


def needs_staging_copy(config: Config) -> bool:
    """Whether the trainer keeps a copy of the published weights on its device.

    It needs none if explorers can read its own. That takes a trainer that never steps while they read, that publishes
    after every step, and whose weights are whole. LoRA's adapters are small, and map faster as one buffer than as many.
    """
    shares_its_own = (
        colocation.is_colocated(config)
        and config.sync.interval == 1
        and config.launcher.ranks == 1
        and not config.model.lora
    )
    return choose(config) == "cuda_ipc" and not shares_its_own
