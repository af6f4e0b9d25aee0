"""Public files, as published, on a tiny model with SmolLM2's tokenizer."""

import pytest
import transformers

from tests import tiny
from tests.project import Project
from tests.records import column

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **tiny.GROUPED)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("gsm8k/train.jsonl", "sft"),
        ("gsm8k/model_solutions.jsonl", "grpo"),
        ("llama-factory/alpaca_en_demo.json", "sft"),
        ("llama-factory/glaive_toolcall_en_demo.json", "sft"),
        ("llama-factory/dpo_en_demo.json", "dpo"),
        ("skywork/aime24.parquet", "grpo"),
    ],
)
def test_a_published_file_trains_with_no_conversion(tmp_path, model, samples, name, algorithm):
    settings = [
        f"tasks.path={samples / name}",
        "tasks.eval_path=null",
        f"trainer.algorithm={algorithm}",
        "trainer.steps=2",
    ]
    settings += [
        "model.max_model_len=2048",
        "model.chat_template=configs/tools.jinja",
        "explorer.reward=math",
        "explorer.stop=[e]",
    ]
    with Project(tmp_path, model) as project:
        project.finish(
            *(project.start(command, *settings) for command in ["train"] + ["explore"] * (algorithm == "grpo"))
        )
        assert project.step() == 2 and column(project, "SELECT count(*) FROM failures") == [0]


def test_the_gsm8k_config_runs_with_a_small_model_and_local_files(tmp_path, model, samples):
    (held_out := tmp_path / "test.jsonl").write_text(
        "".join((samples / "gsm8k/test.jsonl").read_text().splitlines(True)[:4])
    )
    settings = [f"model.path={model}", f"tasks.path={samples}/gsm8k/train.jsonl", f"tasks.eval_path={held_out}"]
    settings += ["trainer.steps=1", "trainer.groups_per_step=2", "model.max_response_tokens=32", "explorer.stop=[e]"]
    with Project(tmp_path, model) as project:
        project.config = "configs/gsm8k.yaml"
        project.run(f"run_dir={project.run_dir}", *settings)
        assert project.step() == 1 and list(project.metric("eval/truncated")) == [0, 1]
