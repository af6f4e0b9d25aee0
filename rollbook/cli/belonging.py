"""A run's folder and its buffer belong together. Refuse a command that would pair either with another."""

from rollbook.buffer.control import state
from rollbook.buffer.storages.base import Storage
from rollbook.cli.runs import CONFIG
from rollbook.config import Config
from rollbook.config.loading import read_settings
from rollbook.config.pinning import identify
from rollbook.errors import ConfigError


def check(config: Config, storage: Storage) -> None:
    """Either may move: a folder keeps its config.yaml, and a buffer keeps the name of its folder."""
    owner = storage.read(state.get, state.RUN_DIR)
    if owner == str(config.run_dir):
        return
    if (config.run_dir / CONFIG).exists():
        before, now = read_settings(config.run_dir / CONFIG)["buffer"], config.buffer
        if (identify("storage", before["storage"]), before["url"]) != (identify("storage", now.storage), now.url):
            raise ConfigError(
                f"The run in {config.run_dir} began in another buffer than {storage.name}. Set buffer.storage and "
                f"buffer.url as its {CONFIG} has them, or use a new run_dir."
            )
    elif owner and config.buffer.url and storage.read(state.last_step):
        raise ConfigError(f"{storage.name} holds the run in {owner}. A new run_dir needs a buffer.url of its own.")


def record(config: Config, storage: Storage) -> None:
    storage.write(state.put, state.RUN_DIR, str(config.run_dir))
