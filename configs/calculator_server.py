"""An MCP server that offers the calculator over standard input and output."""

from calculator import calculator
from mcp.server.mcpserver import MCPServer

server = MCPServer("calculator", log_level="WARNING")
server.add_tool(calculator)

if __name__ == "__main__":
    server.run()
