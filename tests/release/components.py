"""A workflow and rewards that work with both release 0.1.0 and today's code."""

import asyncio
import os

import rollbook


async def ask(task, chat):
    """Ask once, and note which Rollbook did. The task that `HELD_TASK` names never ends, which halts the run there."""
    chat.info["code"] = rollbook.__file__
    if task.id == os.environ.get("HELD_TASK"):
        await asyncio.Event().wait()
    await chat.send(task.prompt)


def ones(response, task):
    return response.count("1") - 0.01 * len(response)


def in_parts(response, task):
    return {"format": float(response[:1].isdigit()), "ones": ones(response, task)}
