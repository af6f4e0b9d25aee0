"""The explorer's judges, put to work on stored episodes."""

import asyncio
from collections.abc import Sequence

from rollbook.analysis.episodes import conversation
from rollbook.config.sections import Config
from rollbook.experience import Experience
from rollbook.explorer.episode import Episode
from rollbook.explorer.judging import Judges
from rollbook.task import Task

_OF_THE_OLD_REWARD = ("rewards", "error")


class Rejudge:
    def __init__(self, config: Config) -> None:
        self._judges = Judges(config)

    async def __call__(self, task: Task, finished: Sequence[Sequence[Experience]]) -> list[list[Experience]]:
        """One group's episodes with their new rewards. It raises what a reward raised on its last try."""
        episodes = [_episode(task, records) for records in finished]
        await asyncio.gather(*(self._judges.score(task, episodes, batch) for batch in (False, True)))
        for episode in episodes:
            if episode.error:
                raise episode.error[1]
        return [episode.final_records(None) for episode in episodes]


def _episode(task: Task, records: Sequence[Experience]) -> Episode:
    infos = ({key: value for key, value in each.info.items() if key not in _OF_THE_OLD_REWARD} for each in records)
    unjudged = [record.replace(reward=None, info=info) for record, info in zip(records, infos, strict=True)]
    first, *rest = conversation(records)
    opening = task.prompt if isinstance(task.prompt, list) else [first]  # the stored text has lost its roles
    return Episode(records[0].episode_id or "", unjudged, [*opening, *rest])
