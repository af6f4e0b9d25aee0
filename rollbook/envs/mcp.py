"""The `mcp` tool, which offers the tools of a Model Context Protocol server through the official client.

Every connection lives on one event loop that runs no user code, so episodes on any loop can share it.
"""

import asyncio
import contextlib
import functools
import os
import shlex
import sys
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from rollbook.envs.remote import ServerUrl, auth_headers, read_variable
from rollbook.errors import ConfigError, describe_failure, require_extra, suggest
from rollbook.explorer.workflows.tool_signatures import ToolSignature
from rollbook.explorer.workflows.tools import Tool, ToolContext, ToolError, ToolProvider, ToolUnavailable
from rollbook.plugins import Options
from rollbook.utils.concurrency import background_loop, on_loop, with_timeout

if TYPE_CHECKING:
    from mcp import Client, types

_HTTP_FAILURE = "Server returned an error response"  # The client makes this internal error of a status such as 503.
_shared_connections: dict[str, "_Connection"] = {}  # by the server's options
_start_slots = asyncio.Semaphore(min(os.cpu_count() or 1, 16))  # Hundreds that start at once would all time out.


class Mcp(Options, ToolProvider):
    """Gives each episode its own server process or HTTP session, or with `shared` one for all of an explorer's."""

    command: str | list[str] | None = None  # Text is split into words as a shell would, but no shell runs it.
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict)
    pass_env: tuple[str, ...] = ()  # the explorer's variables that the command also gets, which stay out of the config
    url: ServerUrl | None = None
    api_key_env: str | None = None
    shared: bool = False
    tools: list[str] | None = Field(None, min_length=1)  # the tools to offer; by default, all of the server's
    start_timeout: float = Field(60.0, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_extra("mcp")
        if bool(self._command_words()) == bool(self.url):
            raise ValueError("it needs either a command or a url.")
        if self.url and (self.args or self.env or self.pass_env):
            raise ValueError("args, env and pass_env are for a command, not for a url.")
        if self.api_key_env and not self.url:
            raise ValueError("api_key_env is for a url. To give a command a key, list its variable in pass_env.")
        return self

    async def open(self, context: ToolContext) -> list[Tool]:
        loop = background_loop("mcp")

        async def close() -> None:
            await on_loop(loop, connection.close())

        async def call(name: str, arguments: Mapping[str, object]) -> object:
            return await on_loop(loop, with_timeout(context.timeout, connection.call(name, arguments)))

        connection = await on_loop(loop, self._get_shared_connection()) if self.shared else _Connection(self)
        if not self.shared:
            context.stack.push_async_callback(close)
        signatures = await on_loop(loop, connection.start())
        return [Tool(signature, functools.partial(call, signature.name)) for signature in signatures]

    async def _get_shared_connection(self) -> "_Connection":
        key = self.model_dump_json()
        if key not in _shared_connections or _shared_connections[key].lost:
            _shared_connections[key] = _Connection(self)
        return _shared_connections[key]

    def _command_words(self) -> list[str]:
        return shlex.split(self.command) if isinstance(self.command, str) else self.command or []

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator["Client"]:
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

        if self.url:
            async with (
                create_mcp_http_client(auth_headers(self.api_key_env)) as http,
                Client(streamable_http_client(self.url, http_client=http)) as client,
            ):
                yield client
            return
        words = [*self._command_words(), *self.args]
        program, *arguments = [sys.executable, *words] if words[0].endswith(".py") else words
        variables = self.env | {name: read_variable(name) for name in self.pass_env}
        async with Client(StdioServerParameters(command=program, args=arguments, env=variables)) as client:
            yield client

    async def _list_tools(self, client: "Client") -> list[ToolSignature]:
        pages = [await client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        tools = {tool.name: tool for page in pages for tool in page.tools}
        if not tools:
            raise ConfigError(f"{self._label} offers no tools.")
        for name in self.tools or ():
            if name not in tools:
                raise ConfigError(f"{self._label} has no tool named {name}. {suggest(name, tools)}")
        offered = (tools[name] for name in self.tools or tools)
        return [ToolSignature(tool.name, tool.description or "", tool.input_schema) for tool in offered]

    @property
    def _label(self) -> str:
        return f"The MCP server {self.url or shlex.join(self._command_words())}"


class _Connection:
    """A client that one task enters and leaves, as the `mcp` package requires. Any task on its loop may call tools."""

    def __init__(self, server: Mcp) -> None:
        self._server = server
        self._client: Client
        self._signatures: list[ToolSignature] = []
        self._holder: asyncio.Task[None] | None = None
        self._failure: BaseException | None = None
        self._started, self._closing = asyncio.Event(), asyncio.Event()

    @property
    def lost(self) -> bool:
        return self._closing.is_set()

    async def start(self) -> list[ToolSignature]:
        """Connect, unless another episode has done so, and return the server's tools."""
        self._holder = self._holder or asyncio.create_task(self._hold())
        await self._started.wait()
        if self._failure:
            raise self._unavailable(self._failure) from self._failure
        return self._signatures

    async def call(self, name: str, arguments: Mapping[str, object]) -> object:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
        from mcp.types import INTERNAL_ERROR, INVALID_PARAMS

        if self.lost:
            raise self._unavailable(self._failure or ConnectionError("the connection was lost"))
        try:
            result = await self._client.call_tool(name, dict(arguments))
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self._closing.set()
            raise self._unavailable(error) from error
        except MCPError as error:
            # A low-level server reports an exception in a tool as an internal error, or in Python as code 0.
            if error.code in (INVALID_PARAMS, INTERNAL_ERROR, 0) and error.message != _HTTP_FAILURE:
                raise ToolError(error.message) from error
            raise self._unavailable(error) from error
        return _content_of(result)

    async def close(self) -> None:
        """Wait until the server has ended. The client kills one that does not end within a few seconds."""
        self._closing.set()
        if self._holder:
            if not self._started.is_set():
                self._holder.cancel()
            await asyncio.wait([self._holder])

    async def _hold(self) -> None:
        server = self._server
        try:
            async with contextlib.AsyncExitStack() as stack:

                async def connect() -> None:
                    self._client = await stack.enter_async_context(server._connect())
                    self._signatures = await server._list_tools(self._client)

                async with _start_slots:
                    await with_timeout(server.start_timeout, connect())
                self._started.set()
                await self._closing.wait()
        except Exception as error:
            self._failure = error
            while isinstance(self._failure, BaseExceptionGroup):  # The client's task groups wrap the cause.
                self._failure = self._failure.exceptions[0]
        finally:
            self._closing.set()
            self._started.set()

    def _unavailable(self, cause: BaseException) -> Exception:
        if isinstance(cause, ConfigError):
            return ConfigError(str(cause))
        error_class = ConfigError if isinstance(cause, FileNotFoundError | PermissionError) else ToolUnavailable
        return error_class(f"{self._server._label} failed with {describe_failure(cause)}")


def _content_of(result: "types.CallToolResult") -> object:
    """Return a result as text, as a list of text and images, or else as its structured content."""
    parts = [_part_of(block) for block in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise ToolError(text)
    if not parts and result.structured_content is not None:
        return result.structured_content
    return text if all(isinstance(part, str) for part in parts) else parts


def _part_of(block: "types.ContentBlock") -> str | dict[str, Any]:
    if block.type == "text":
        return block.text
    if block.type == "image":
        return {"type": "image", "image": f"data:{block.mime_type};base64,{block.data}"}
    if block.type == "resource_link":
        return f"{block.name}: {block.uri}"
    if block.type == "resource" and hasattr(block.resource, "text"):
        return block.resource.text
    return f"[{block.type} content was left out]"
