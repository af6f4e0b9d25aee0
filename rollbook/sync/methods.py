"""Choose the transport by which a run's weights reach its explorers."""

from rollbook import plugins
from rollbook.config import Config
from rollbook.sync import colocation


def choose_method(config: Config) -> str:
    """Return `sync.method`, with `auto` resolved to `cuda_ipc` or `checkpoint`."""
    if config.sync.method != "auto":
        return config.sync.method
    can_share = config.purpose == "rollouts" and runs_torch_engine(config) and colocation.share_a_gpu(config)
    return "cuda_ipc" if can_share else "checkpoint"


def runs_torch_engine(config: Config) -> bool:
    return plugins.split("engine", config.explorer.engine)[0] == "torch"


def needs_staging_copy(config: Config) -> bool:
    """Return whether the trainer must keep a copy of the published weights on its device, for `cuda_ipc`.

    Explorers can read the live weights instead if the trainer is colocated with them, publishes after every step, and
    is not sharded. LoRA adapters are always copied, because they are small and map faster as one buffer than as many.
    """
    shares_live_weights = (
        colocation.is_colocated(config)
        and config.sync.interval == 1
        and config.launcher.ranks == 1
        and not config.model.lora
    )
    return choose_method(config) == "cuda_ipc" and not shares_live_weights
