"""`rollbook check` describes a run without starting it."""

import json

from rollbook.config.loader import make_config
from rollbook.launcher.check import check


def report(tmp_path, tiny_model, *overrides):
    rows = [{"question": "1 + 1", "answer": "2"}, {"question": "1 + " * 200, "answer": "2"}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = {"path": str(tiny_model), "max_model_len": 64, "max_response_tokens": 8}
    settings = {"run_dir": str(tmp_path / "run"), "model": model, "tasks": {"path": str(tmp_path / "rows.jsonl")}}
    text = "\n".join(check(make_config(settings, overrides)))
    assert not (tmp_path / "run").exists()
    return text


def test_an_sft_example_is_shown_with_its_trained_tokens(tmp_path, tiny_model):
    text = report(tmp_path, tiny_model, "trainer.algorithm=sft")
    assert "⟦2" in text and "Rows that fit in 64 tokens: 50.0% (1 of 2; 1 too long)" in text
    assert "Training path: prefix tree" in text and "Decoding path" not in text


def test_a_task_is_shown_as_its_workflow_sends_it(tmp_path, tiny_model):
    text = report(tmp_path, tiny_model, "explorer.workflow={name: single_turn, system_prompt: '77'}")
    assert text.index("77") < text.index("1 + 1") < text.index("⟦the sampled response⟧")
    assert "50.0%" in text and "Decoding path: prefix tree" in text and "KV cache" in text


def test_the_first_prompt_is_shown_even_if_none_fits(tmp_path, tiny_model):
    text = report(tmp_path, tiny_model, "model.max_prompt_tokens=2")
    assert text.count("⟦the sampled response⟧") == 1 and "(0 of 2; 2 too long)" in text


def test_no_mcp_server_is_started(tmp_path, tiny_model):
    tools = json.dumps([{"name": "mcp", "command": ["touch", str(tmp_path / "started")]}])
    workflow = f"explorer.workflow={{name: tool_agent, tools: {tools}}}"
    text = report(tmp_path, tiny_model, workflow, "model.chat_template=configs/tools.jinja")
    assert "No MCP server is started" in text and not (tmp_path / "started").exists()
