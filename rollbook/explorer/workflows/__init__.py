"""A workflow is an async function of a task and a chat. It returns the reward, or None to use `explorer.reward`."""

from rollbook.explorer.chat import Chat
from rollbook.explorer.game_session import Seat, Table
from rollbook.explorer.workflows.environment import Environment
from rollbook.explorer.workflows.one_turn import single_turn
from rollbook.explorer.workflows.tool_agent import ToolAgent
from rollbook.explorer.workflows.tools import ToolResult, ToolUnavailable

__all__ = ["Chat", "Environment", "Seat", "Table", "ToolAgent", "ToolResult", "ToolUnavailable", "single_turn"]
