"""The `agent` workflow: run a program that calls the model through OpenAI's or Anthropic's API."""

import asyncio
import base64
import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from rollbook import plugins
from rollbook.errors import MASK, ConfigError
from rollbook.experience import Task
from rollbook.explorer.chat import Chat, prompts_of, responses_of
from rollbook.explorer.episode import FINAL_RESPONSE
from rollbook.explorer.workflows.one_turn import initial_messages
from rollbook.media import MediaItem, png_data_url
from rollbook.plugins import Options
from rollbook.policy.messages import Message, Part
from rollbook.policy.vision import media_io
from rollbook.utils import process_tree
from rollbook.utils.concurrency import in_thread

MAX_OUTPUT_BYTES = 2**20  # Only the end of what an agent prints is kept.
SHOWN_ERROR_CHARACTERS = 2000
_NO_CALL = "got no response from the model at the base URL in its environment"
_SHOWS_ANSWER = (
    "the agent showed the model its whole standard input, which holds the task's answer. "
    "Start it from a script that passes on only the prompt"
)
# These variables are credentials, or would send an SDK to its provider.
_WITHHELD = re.compile(
    r"^(OPENAI|AZURE_OPENAI|ANTHROPIC|CLAUDE_CODE_USE)_|(^|_)(API)?KEY(_|$)|TOKEN(_|$)|SECRET|PASSWORD|CREDENTIAL",
    re.IGNORECASE,
)


class _Finished(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


class Agent(Options):
    """Runs `command` for each episode, with the task as JSON on its standard input. Rewards see its last output."""

    command: list[str] = Field(min_length=1)
    pass_env: tuple[str, ...] = ()  # the variables that the agent inherits although they look like credentials

    async def __call__(self, task: Task, chat: Chat) -> None:
        task_json = await in_thread(lambda: _task_json(task))
        async with chat.endpoint() as api:
            env = self._inherited_env() | api.env
            finished = await _run(self._resolved_command(env["PATH"]), env, task_json)
        if task.answer is not None and any(task_json.decode().strip() in prompt for prompt in prompts_of(chat)):
            raise RuntimeError(_SHOWS_ANSWER)
        responses = responses_of(chat)
        if finished.exit_code or not responses:
            problem = f"exited with code {finished.exit_code}" if finished.exit_code else _NO_CALL
            error_output = finished.stderr.replace(api.key, MASK).strip()[-SHOWN_ERROR_CHARACTERS:]
            error = RuntimeError(f"the agent {problem}: {_last_line(error_output) or 'it printed no error'}")
            error.add_note(error_output)
            raise error
        if output := finished.stdout.replace(api.key, MASK).strip():
            chat.note(**{FINAL_RESPONSE: _printed_last(output, responses)})

    def _inherited_env(self) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if name in self.pass_env or not _WITHHELD.search(name)}
        # As in an activated environment, `python` is the interpreter that Rollbook runs on.
        return env | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}

    def _resolved_command(self, path: str) -> list[str]:
        program, *arguments = self.command
        if not (executable := shutil.which(program, path=path)):
            raise ConfigError(f"The agent's command cannot be run: '{program}' is not an executable program.")
        return [executable, *map(_local_argument, arguments)]


def _local_argument(argument: str) -> str:
    """Return the path of a script on this machine, which on Ray may be a copy. Return any other argument as it is."""
    is_missing_script = os.path.isabs(argument) and argument.endswith(".py") and not os.path.exists(argument)
    return str(plugins.on_this_machine(argument)) if is_missing_script else argument


async def _run(command: Sequence[str], env: Mapping[str, str], stdin: bytes) -> _Finished:
    """Run a command. Every process that it starts is killed when it exits, or when this is cancelled."""
    lifeline, lifeline_end = os.pipe()
    with open(lifeline_end, "wb", buffering=0) as stop_signal:
        with open(lifeline, "rb"):
            process = await asyncio.create_subprocess_exec(
                *process_tree.guarded(command, lifeline),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env=env,
                pass_fds=[lifeline],
                start_new_session=True,
            )
        assert process.stdin and process.stdout and process.stderr
        process.stdin.write(stdin)
        process.stdin.close()
        outputs = asyncio.gather(_read_end(process.stdout), _read_end(process.stderr))
        try:
            stdout, stderr = await asyncio.shield(outputs)
        finally:
            with contextlib.suppress(BrokenPipeError):
                stop_signal.write(b"\0")
            while process.returncode is None:  # An event loop that is closing cancels this a second time.
                with contextlib.suppress(asyncio.CancelledError):
                    await process.wait()
    return _Finished(process.returncode, stdout, stderr)


async def _read_end(stream: asyncio.StreamReader) -> str:
    data = bytearray()
    while chunk := await stream.read(MAX_OUTPUT_BYTES):
        data += chunk
        del data[:-MAX_OUTPUT_BYTES]
    return data.decode(errors="replace")


def _printed_last(output: str, responses: Sequence[str]) -> str:
    """Return the last line, which may be JSON text. If the output ends with a response, return all of its lines."""
    if printed := max(filter(output.endswith, responses), key=len, default=""):
        return _last_line(output.removesuffix(printed)) + printed
    line = _last_line(output)
    with contextlib.suppress(ValueError):
        return str(json.loads(line)) if line.startswith('"') else line
    return line


def _last_line(text: str) -> str:
    return text.rpartition("\n")[2]


def _task_json(task: Task) -> bytes:
    """Return the task for the agent. `messages` is its prompt in OpenAI's form, with each image as a data URL."""
    messages = [] if task.prompt is None else list(map(_with_data_urls, initial_messages(None, task.prompt)))
    prompt = messages if isinstance(task.prompt, list) else task.prompt
    fields = {"id": task.id, "prompt": prompt, "messages": messages, "answer": task.answer, "tools": list(task.tools)}
    return json.dumps(fields | {"row": dict(task.row)}, default=_as_json).encode() + b"\n"


def _with_data_urls(message: Message) -> Message:
    if not isinstance(message.get("content"), list):
        return message
    parts = media_io.load_media(message)["content"]
    return {
        **message,
        "content": [part if part["type"] == "text" else _image_url(part[part["type"]]) for part in parts],
    }


def _image_url(item: MediaItem) -> Part:
    if item.kind == "video":
        raise ConfigError("The agent workflow cannot pass on a task's video, because the APIs take only images.")
    return {"type": "image_url", "image_url": {"url": png_data_url(item.pixels, compress_level=6)}}


def _as_json(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)
