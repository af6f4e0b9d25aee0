"""A real MCP server for the tests."""

import asyncio
import io
import os

import PIL.Image
from mcp.server.mcpserver import Image, MCPServer
from mcp.shared.exceptions import MCPError

server = MCPServer("tests", log_level="CRITICAL")


@server.tool()
def process() -> int:
    """Return the id of the server's process."""
    return os.getpid()


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "waited"


@server.tool()
def draw() -> Image:
    PIL.Image.new("RGB", (4, 3), "red").save(file := io.BytesIO(), "png")
    return Image(data=file.getvalue(), format="png")


@server.tool()
def fail(code: int) -> str:
    raise MCPError(code, "no such file")


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run()
