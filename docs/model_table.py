"""Write the table of families in models.md from the test suites' templates and models: `python -m docs.model_table`."""

import re
from pathlib import Path

import torch
import transformers

from rollbook import RollbookError
from rollbook.data.sft import tokenize_messages
from rollbook.policy.architecture import path_of
from rollbook.policy.tokenizer import ChatTokenizer
from tests import tiny
from tests.templates import families
from tests.templates.test_sft import TOOLS

PAGE = Path(__file__).with_name("models.md")
HEADER = ["family", "template", "thinking", "tool syntax", "SFT", "SFT with reasoning", "decoding path"]

# Each family's template in the `trl` package, and its architecture in tests/tiny.py.
FAMILIES = {
    "Qwen2.5": ("qwen2_5", "qwen2"),
    "Qwen3": ("qwen3", "qwen3"),
    "Qwen3 Instruct 2507": ("qwen3_instruct_2507", "qwen3"),
    "Qwen3 Thinking 2507": ("qwen3_thinking_2507", "qwen3"),
    "Qwen3-Coder": ("qwen3_coder", "qwen3_moe"),
    "Qwen3-Coder-Next": ("qwen3_coder_next", "qwen3_next"),
    "Qwen3.5": ("qwen3_5_think", "qwen3_5"),
    "Qwen3.6": ("qwen3_6", "qwen3_5_moe"),
    "Qwen3.8": ("qwen3_8", "qwen3_5"),
    "DeepSeek-R1-Distill": ("deepseek_r1_distill", "qwen2"),
    "Llama 3": ("llama3", "llama"),
    "Llama 3.1": ("llama3_1", "llama"),
    "Llama 3.2": ("llama3_2", "llama"),
    "Gemma 2": ("gemma", "gemma2_softcap"),
    "Gemma 3": ("gemma3", "gemma3_mixed"),
    "Gemma 4": ("gemma4", "gemma4"),
    "GLM-4.5": ("glm4moe", "glm4_moe"),
    "Mistral, without tools": ("mistral", "mistral_sliding"),
    "Mistral Medium 3.5": ("mistral_medium_3_5", "mistral_sliding"),
    "gpt-oss": ("gptoss", "gpt_oss"),
    "LFM2": ("lfm2", "lfm2_convolution"),
    "SmolLM2": ("smollm2", "llama"),
}


def thinking(tokenizer: ChatTokenizer) -> str:
    syntax = tokenizer.template.thinking
    if not syntax:
        return "none"
    return f"`{syntax.open.strip()}`" + (", opened by the prompt" if tokenizer.template.opening else "")


def tool_syntax(tokenizer: ChatTokenizer) -> str:
    try:
        tokenizer.check_tools(TOOLS)
        return tokenizer.template.check_tool_syntax().name
    except RollbookError:
        return "none"


def sft_records(tokenizer: ChatTokenizer, **response_fields: str) -> str:
    turn = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer", **response_fields}]
    return "one record" if len(tokenize_messages(tokenizer, 2 * turn, max_tokens=2**16)) == 1 else "a record a turn"


def decoding_path(architecture: str) -> str:
    with torch.device("meta"):
        path = path_of(transformers.AutoModelForCausalLM.from_config(tiny.config(architecture)))
    if not path.shares_prefixes:
        return "padded batches"
    return "prefix tree, not paged" if path.paging_obstacle else "prefix tree"


def row(family: str, template: str, architecture: str) -> list[str]:
    tokenizer = families.chat_tokenizer(template)
    sft = [sft_records(tokenizer), sft_records(tokenizer, reasoning_content="Thought")]
    return [family, f"`{template}`", thinking(tokenizer), tool_syntax(tokenizer), *sft, decoding_path(architecture)]


def page() -> str:
    rows = [HEADER, ["---"] * len(HEADER), *(row(family, *names) for family, names in FAMILIES.items())]
    table = "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n" for cells in rows)
    return re.sub(r"(?m)^\| family \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
