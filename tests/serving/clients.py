"""A chat behind its endpoint, and one tool loop for each API, written with the real SDKs."""

import asyncio
import contextlib
import json
import ssl
from types import SimpleNamespace

import anthropic
import openai

from rollbook.config import Config
from rollbook.engines.base import Generation
from rollbook.explorer.chat import Chat
from rollbook.explorer.session import SamplingConfig
from tests.templates import families
from tests.templates.scripted import ScriptedEngine

END = "<|im_end|>"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
FUNCTION = {"name": "add", "description": "Add.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = [{"role": "user", "content": "Well?"}]
TWO_CALLS = (
    "<think>\nI should add.\n</think>\n\nAdding.\n"
    '<tool_call>\n{"name":"add",  "arguments":{"b":2.0,"a":1}}\n</tool_call>'
    '\n<tool_call>\n{"name": "add", "arguments": {"a": 10, "b": 20}}\n</tool_call>'
)
ANSWER = "<think>\nDone.\n</think>\n\nThey are 3 and 30."
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading them would take most of each test's time.


class GatedEngine(ScriptedEngine):
    """Holds every request while `gate` is closed."""

    def __init__(self, responses, tokenizer=None):
        super().__init__(tokenizer or families.chat_tokenizer("qwen3"), responses)
        self.requests, self.aborted, self.gate = [], [], asyncio.Event()
        self.gate.set()

    async def generate(self, request):
        self.requests.append(request)
        await until(lambda: self.gate.is_set() or request in self.aborted)
        return (
            Generation([5], [0.0], [0], "abort", "abort")
            if request in self.aborted
            else await super().generate(request)
        )

    def abort(self, request):
        self.aborted.append(request)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def without_info(records):
    """Return records as `send` makes them, which lists no tool calls."""
    return [
        record.replace(info={key: value for key, value in record.info.items() if key != "tool_calls"})
        for record in records
    ]


def new_chat(engine, member=0, **config):
    config = Config(run_dir="unused", model={"path": "org/tiny", "max_response_tokens": 400}, **config)
    return Chat(engine, SamplingConfig.of(config, False), "t", "g", member)


@contextlib.asynccontextmanager
async def connected(chat):
    """Yield the chat's endpoint, and a client of each SDK that does not retry."""
    async with chat.endpoint() as api:
        clients = [
            client_type(
                base_url=api.env[f"{name}_BASE_URL"],
                api_key=api.env[f"{name}_API_KEY"],
                max_retries=0,
                http_client=sdk.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES, trust_env=False),
            )
            for name, sdk, client_type in (
                ("OPENAI", openai, openai.AsyncOpenAI),
                ("ANTHROPIC", anthropic, anthropic.AsyncAnthropic),
            )
        ]
        async with clients[0], clients[1]:
            yield SimpleNamespace(api=api, openai=clients[0], anthropic=clients[1])


def _sum(arguments):
    return str(int(sum((json.loads(arguments) if isinstance(arguments, str) else arguments).values())))


async def chat_completions(clients, stream=False, strips=False, question="Well?"):
    """Answer the model's calls in reverse order. With `strips`, drop its reasoning and rewrite its calls."""
    messages = [{"role": "user", "content": question}]
    while True:
        request = {"model": "gpt", "messages": messages, "tools": TOOLS, "temperature": 0}
        if stream:
            async with clients.openai.chat.completions.stream(**request) as events:
                response = await events.get_final_completion()
        else:
            response = await clients.openai.chat.completions.create(**request)
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content
        assert response.choices[0].finish_reason == "tool_calls"
        echoed = message.model_dump()
        if strips:
            del echoed["reasoning_content"]
            for number, call in enumerate(echoed["tool_calls"]):
                arguments = {key: int(value) for key, value in json.loads(call["function"]["arguments"]).items()}
                call["id"], call["function"]["arguments"] = str(number), json.dumps(arguments, sort_keys=True, indent=1)
        messages.append(echoed)
        for call in reversed(echoed["tool_calls"]):
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": _sum(call["function"]["arguments"])}
            )


async def responses(clients, stream=False, strips=False, question="Well?"):
    items = [{"role": "user", "content": question}]
    while True:
        request = {"model": "gpt", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if stream:
            async with clients.openai.responses.stream(**request) as events:
                response = await events.get_final_response()
        else:
            response = await clients.openai.responses.create(**request)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += [item for item in response.output if not (strips and item.type == "reasoning")]
        for call in reversed(calls):
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": _sum(call.arguments)})


async def messages(clients, stream=False, strips=False, question="Well?"):
    history = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    tools = [{"name": "add", "description": "Add.", "input_schema": PARAMETERS}]
    while True:
        request = {"model": "claude", "max_tokens": 1000, "messages": history, "tools": tools}
        if stream:
            async with clients.anthropic.messages.stream(**request) as events:
                response = await events.get_final_message()
        else:
            response = await clients.anthropic.messages.create(**request)
        if response.stop_reason != "tool_use":
            return response.content[-1].text
        blocks = [block for block in response.content if not (strips and block.type == "thinking")]
        uses = [block for block in reversed(blocks) if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": _sum(use.input)} for use in uses]
        history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
