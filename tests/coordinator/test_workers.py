import pytest

from rollbook.coordinator.workers import check_settings_unchanged
from rollbook.errors import ConfigError


def test_a_key_that_an_older_run_did_not_store_must_keep_its_default():
    stored = {"model.path": "base", "tasks.shuffle": False}
    check_settings_unchanged(stored, stored | {"model.chat_template_kwargs": {}, "trainer.router_loss_coef": 0.1})
    with pytest.raises(ConfigError, match=r'tasks\.sampler was null and is now "curriculum"'):
        check_settings_unchanged(stored, stored | {"tasks.sampler": "curriculum"})
