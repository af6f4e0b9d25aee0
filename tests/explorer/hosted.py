"""Functions that tests run in worker processes, where importing a test module would be slow."""

import os
import time

from rollbook.envs import text_games


def ranks(responses, task):
    return [sorted(responses).index(response) for response in responses]


async def ranks_later(responses, task):
    return ranks(responses, task)


class Heavy:
    def __init__(self, start=0):
        time.sleep(start)

    def __call__(self, response, task):
        if response == "hang":
            9**9**9
        if response == "crash":
            os._exit(5)
        return {"process": os.getpid(), "share": 1 / len(response)}


def idle_games():
    return sum(map(len, text_games._idle_envs.values()))
