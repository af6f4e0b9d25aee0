"""What other commands do with a run that `rollbook serve` has recorded."""

import pytest

from rollbook.buffer.storages import connect
from rollbook.coordinator import setting_changes
from rollbook.errors import ConfigError
from rollbook.serving import episodes


@pytest.fixture
def recorded(url):
    storage = connect(url)
    for name in "abc":
        storage.write(episodes.open_episode, episodes.NewEpisode(name), 60)
    storage.write(episodes.put_reward, "a", 0)
    yield storage
    storage.close()


@pytest.mark.parametrize("storage", ["sqlite"])
def test_the_model_cannot_change_under_recorded_episodes(recorded):
    def join(**model):
        settings = {f"model.{name}": value for name, value in model.items()}
        recorded.write(setting_changes.apply, {"explorer": settings}, ["explorer"], [], 0)

    join(path="first", max_model_len=100)
    join(path="first", max_model_len=200)
    with pytest.raises(ConfigError, match="recorded episodes with another model"):
        join(path="second", max_model_len=200)


@pytest.mark.parametrize("storage", ["sqlite", "postgresql"])
def test_status_counts_the_waiting_episodes(recorded, url, rollbook):
    assert "episodes  2 waiting for a reward, 1 waiting for a group" in rollbook("status", url).out
