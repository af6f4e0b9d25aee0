"""Score stored episodes again with the configured rewards, for `rollbook apply` and `rollbook replay`."""

import asyncio
from collections.abc import Sequence

from rollbook.buffer.conversation import conversations
from rollbook.config.schema import Config
from rollbook.data.chat_formats import stored_conversation
from rollbook.experience import Experience, Task
from rollbook.explorer.episode import Episode
from rollbook.explorer.rewards.runner import RewardManager
from rollbook.policy.messages import is_only_text


class Rescorer:
    def __init__(self, config: Config) -> None:
        self._rewards = RewardManager(config)
        self._stop_strings = config.explorer.stop

    async def __call__(self, task: Task, finished: Sequence[Sequence[Experience]]) -> list[list[Experience]]:
        """Return one group's episodes with their new rewards. If a reward fails on its last try, raise its error."""
        episodes = [_as_episode(task, list(map(self._before_scoring, records))) for records in finished]
        await asyncio.gather(*(self._rewards.score(task, episodes, batch) for batch in (False, True)))
        for episode in episodes:
            if episode.error is not None:
                raise episode.error
        return [
            [new.replace(response=old.response) for new, old in zip(episode.final_records(None), stored, strict=True)]
            for episode, stored in zip(episodes, finished, strict=True)
        ]

    def _before_scoring(self, record: Experience) -> Experience:
        """Return a stored record as the rewards would have seen it, without what the old reward added."""
        info = {key: value for key, value in record.info.items() if key not in ("rewards", "error")}
        response, stop = record.response, record.stop_reason
        if stop and stop in self._stop_strings and not response.endswith(stop):
            response += stop  # Release 0.1.0 stored the stop string in `stop_reason` only.
        return record.replace(reward=None, info=info, response=response)


def _as_episode(task: Task, records: list[Experience]) -> Episode:
    rebuilt = conversations(records)
    if rebuilt and all(map(is_only_text, rebuilt[-1].messages)):  # Only the task still has the prompt's images.
        return Episode(records[0].episode_id or "", records, list(rebuilt[-1].messages))
    first, *rest = stored_conversation(records)
    initial_messages = task.prompt if isinstance(task.prompt, list) else [first]  # The stored text has no roles.
    return Episode(records[0].episode_id or "", records, [*initial_messages, *rest])
