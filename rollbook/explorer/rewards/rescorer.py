"""The explorer's judges, put to work on stored episodes."""

import asyncio
from collections.abc import Sequence

from rollbook.config.schema import Config
from rollbook.data.chat_formats import stored_conversation
from rollbook.experience import Experience, Task
from rollbook.explorer.episode import Episode
from rollbook.explorer.rewards.runner import RewardManager

_OF_THE_OLD_REWARD = ("rewards", "error")


class Rescorer:
    def __init__(self, config: Config) -> None:
        self._judges, self._stop = RewardManager(config), config.explorer.stop

    async def __call__(self, task: Task, finished: Sequence[Sequence[Experience]]) -> list[list[Experience]]:
        """One group's episodes with their new rewards. It raises what a reward raised on its last try."""
        episodes = [_episode(task, list(map(self._with_stop_string, records))) for records in finished]
        await asyncio.gather(*(self._judges.score(task, episodes, batch) for batch in (False, True)))
        for episode in episodes:
            if episode.error:
                raise episode.error[1]
        return [
            [new.replace(response=old.response) for new, old in zip(episode.final_records(None), stored, strict=True)]
            for episode, stored in zip(episodes, finished, strict=True)
        ]

    def _with_stop_string(self, record: Experience) -> Experience:
        """A record stored by release 0.1.0 has its stop string in `stop_reason`, but not in `response`."""
        stop = record.stop_reason
        if stop and stop in self._stop and not record.response.endswith(stop):
            return record.replace(response=record.response + stop)
        return record


def _episode(task: Task, records: Sequence[Experience]) -> Episode:
    infos = ({key: value for key, value in each.info.items() if key not in _OF_THE_OLD_REWARD} for each in records)
    unjudged = [record.replace(reward=None, info=info) for record, info in zip(records, infos, strict=True)]
    first, *rest = stored_conversation(records)
    opening = task.prompt if isinstance(task.prompt, list) else [first]  # the stored text has lost its roles
    return Episode(records[0].episode_id or "", unjudged, [*opening, *rest])
