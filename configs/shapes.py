"""A vision task: draw an image of a few discs from a seed, and ask the model how many there are."""

import random

from PIL import Image, ImageDraw

from rollbook import Task
from rollbook.explorer.workflows import Chat

COLOURS = ("red", "green", "blue", "orange", "purple")


def draw(seed: int) -> tuple[Image.Image, int]:
    rng, image = random.Random(seed), Image.new("RGB", (256, 256), "white")
    count = rng.randint(1, 5)
    for cell in rng.sample(range(9), count):
        x, y = (85 * index + rng.randint(5, 25) for index in divmod(cell, 3))
        ImageDraw.Draw(image).ellipse((x, y, x + 55, y + 55), fill=rng.choice(COLOURS))
    return image, count


async def count_discs(task: Task, chat: Chat) -> float:
    image, count = draw(task.row["seed"])
    response = await chat.send([image, "How many circles are there? Answer with a digit."])
    return float(response.strip(" .") == str(count))
