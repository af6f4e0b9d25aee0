"""Pictures of a few discs, drawn from a seed, and the question of how many there are."""

import random

from PIL import Image, ImageDraw

from rollbook import Task
from rollbook.explorer.workflows import Chat

COLOURS = ("red", "green", "blue", "orange", "purple")


def draw(seed: int) -> tuple[Image.Image, int]:
    rng, picture = random.Random(seed), Image.new("RGB", (256, 256), "white")
    count = rng.randint(1, 5)
    for cell in rng.sample(range(9), count):
        x, y = (85 * each + rng.randint(5, 25) for each in divmod(cell, 3))
        ImageDraw.Draw(picture).ellipse((x, y, x + 55, y + 55), fill=rng.choice(COLOURS))
    return picture, count


async def count_discs(task: Task, chat: Chat) -> float:
    picture, count = draw(task.row["seed"])
    reply = await chat.send([picture, "How many circles are there? Answer with a digit."])
    return float(reply.strip(" .") == str(count))
