"""The `reward_model` reward, on tiny classifiers of real architectures."""

import pytest
import torch
import transformers

from rollbook import Task, plugins
from rollbook.errors import ConfigError
from rollbook.utils.concurrency import PermanentFailure
from tests import tiny
from tests.explorer import stage


def save_classifier(folder, labels=("score",), template=stage.TEMPLATE):
    torch.manual_seed(0)
    tokenizer = stage.tokenizer(template=template)
    settings = stage.text_config(tokenizer) | {"id2label": dict(enumerate(labels)), "max_position_embeddings": 512}
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**settings)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model, tokenizer


def reward(folder, **options):
    return {"name": "reward_model", "path": str(folder), **options}


def test_the_score_is_the_logit_of_the_conversation_without_its_thinking(tmp_path):
    model, tokenizer = save_classifier(tmp_path)
    workflow = {"name": "single_turn", "system_prompt": "Be brief."}
    [record] = stage.records(workflow, ["<think>Hmm.</think>Fine."], reward=reward(tmp_path))
    turns = [("system", "Be brief."), ("user", "Well?"), ("assistant", "Fine.")]
    inputs = tokenizer.apply_chat_template(
        [{"role": role, "content": text} for role, text in turns], return_tensors="pt"
    )
    assert record.reward == pytest.approx(model(**inputs).logits.item(), abs=1e-6)


def test_a_classifier_without_a_template_reads_a_pair_and_gives_a_labels_probability(tmp_path):
    model, tokenizer = save_classifier(tmp_path, labels=("bad", "good"), template=None)
    expected = model(**tokenizer("Well?", "Fine.", return_tensors="pt")).logits.softmax(1)[0, 1].item()
    task = Task(prompt="Well?")
    assert plugins.build("reward", reward(tmp_path, label="good"))("Fine.", task) == pytest.approx(expected)
    with pytest.raises(ConfigError, match="The choices are: bad, good"):
        plugins.build("reward", reward(tmp_path))("Fine.", task)


def test_a_conversation_that_is_too_long_is_not_scored_in_part(tmp_path):
    save_classifier(tmp_path)
    with pytest.raises(PermanentFailure, match="reads at most 512"):
        plugins.build("reward", reward(tmp_path))("x" * 600, Task(prompt="Well?"))


def test_a_language_model_and_an_empty_folder_are_refused_on_first_use(tmp_path):
    (tmp_path / "empty").mkdir()
    for folder, cause in ((tiny.save(tmp_path / "policy"), "not a reward model"), (tmp_path / "empty", "Cannot load")):
        scorer = plugins.build("reward", reward(folder))
        with pytest.raises(ConfigError, match=cause):
            scorer("1", Task(prompt="1"))
