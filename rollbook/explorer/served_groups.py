"""Turn served episodes into groups, run the operators on them, and drop the episodes whose reward never came."""

import asyncio
import contextlib
import logging
import random
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from rollbook.buffer.effects import Entry
from rollbook.buffer.serialization import CorruptPayload
from rollbook.buffer.write import GroupInsert, check_size
from rollbook.config import Config
from rollbook.coordinator.workers import Worker
from rollbook.errors import StorageError
from rollbook.experience import MAX_GROUP_RECORDS, Experience, Group
from rollbook.explorer.agent_tool_calls import with_tool_results
from rollbook.explorer.served_calls import unpack_calls
from rollbook.operators.operator import Job, OperatorError, Tokenize
from rollbook.operators.pipeline import Filtered, Pipeline
from rollbook.serving import episodes
from rollbook.serving.episodes import Closing, StoredEpisode

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0  # between checks for due episodes while no reward arrives


@dataclass(frozen=True)
class _Deal:
    """Groups that are yet to be stored, and the episodes that they are made of."""

    episodes: Sequence[StoredEpisode]
    groups: list[Group]

    def closing(self, entries: Sequence[Entry], have_expired: bool = False) -> Closing:
        group_ids = {record.episode_id: group.id for group in self.groups for record in group.experiences}
        return Closing(self.episodes, [group_ids.get(episode.id) for episode in self.episodes], entries, have_expired)


class Grouper:
    """Keeps nothing in memory: an episode is in the `calls` table until the commit that stores its group."""

    def __init__(self, config: Config, worker: Worker, tokenize: Tokenize | None) -> None:
        self._config, self._worker, self._tokenize = config, worker, tokenize
        self._pipeline = Pipeline.from_config(config)
        self._trains_truncated = config.explorer.truncated_reward is not None or bool(self._pipeline.train_truncated)
        self._has_news = asyncio.Event()
        self._dropped_streak = 0

    def wake(self) -> None:
        self._has_news.set()

    async def run(self, on_stored: Callable[[], Awaitable[None]]) -> None:
        """Store groups as they become due, until this is cancelled."""
        while True:
            self._has_news.clear()
            if await self.close_due():
                await on_stored()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._has_news.wait()

    async def close_due(self) -> bool:
        """Close a named group, a step's worth of other episodes and some expired ones. Return whether any were due."""
        read = self._worker.storage.read
        size, group_count = self._config.explorer.group_size, self._config.trainer.groups_per_step
        if named := await asyncio.to_thread(read, episodes.due_named_group, size, self._trains_truncated):
            await self._filter_and_store(await asyncio.to_thread(self._deal, named, size))
        if pool := await asyncio.to_thread(read, episodes.full_pool, size * group_count):
            # Episodes that arrive together tend to have similar rewards, which a group's baseline would cancel.
            random.Random(f"{self._config.seed}:{pool[0].seq}").shuffle(pool)
            await self._filter_and_store(await asyncio.to_thread(self._deal, pool, size))
        if expired := await asyncio.to_thread(read, episodes.expired_episodes):
            await self._drop_expired(await asyncio.to_thread(self._deal, expired, 1, is_rewarded=False))
        return bool(named or pool or expired)

    def _deal(self, members: Sequence[StoredEpisode], size: int, is_rewarded: bool = True) -> _Deal:
        """Make a group of every `size` episodes."""
        groups = []
        for start in range(0, len(members), size):
            loaded = (self._records(episode, is_rewarded) for episode in members[start : start + size])
            groups += _as_groups([records for records in loaded if records])
        return _Deal(members, groups)

    def _records(self, episode: StoredEpisode, is_rewarded: bool) -> list[Experience]:
        try:
            calls = unpack_calls(self._worker.storage.read(episodes.calls_of, episode.id))
        except CorruptPayload as error:
            log.warning("The episode %s is left out, because one of its calls is corrupt: %s.", episode.id, error)
            return []
        reward = episode.reward
        if is_rewarded and any(call.record.truncate_status for call in calls):
            reward = self._config.explorer.truncated_reward
        records = with_tool_results([call.record for call in calls], calls)
        return [
            record.replace(reward=reward, task_id=episode.task_id, info=record.info | {"completion_id": call.id})
            for call, record in zip(calls, records, strict=True)
        ]

    async def _filter_and_store(self, deal: _Deal) -> None:
        async def commit(results: list[Filtered]) -> None:
            entries = [
                Entry(replace(self._insert(group), filter_result=filtered.result), filtered.effects)
                for group, filtered in zip(deal.groups, results, strict=True)
            ]
            if await self._close(deal.closing(entries)):
                self._warn_of_drops(entries)

        try:
            await self._pipeline.filter(list(map(Job, deal.groups)), commit, self._worker.storage, self._tokenize)
        except OperatorError as error:
            log.warning("%s The groups are stored, and the trainer will run the operators on them again.", error)
            await self._close(deal.closing([Entry(self._insert(group)) for group in deal.groups]))

    async def _drop_expired(self, deal: _Deal) -> None:
        """Store expired episodes as dropped. The operators never see them, so none can give them a reward."""
        entries = [
            Entry(replace(self._insert(group), filter_result=self._pipeline.drop(group, "no_reward")))
            for group in deal.groups
        ]
        if await self._close(deal.closing(entries, have_expired=True)):
            log.info("%d episode(s) got no reward within serve.episode_timeout, and were dropped.", len(deal.episodes))

    def _insert(self, group: Group) -> GroupInsert:
        # `attempt` tells the trainer that this run sampled the group, so that it checks the group's logprobs.
        return GroupInsert(group, attempt=0, explorer=self._worker.name)

    async def _close(self, closing: Closing) -> bool:
        return await self._worker.write(episodes.close, closing, self._config.buffer.where)

    def _warn_of_drops(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._dropped_streak = streak = self._dropped_streak + 1 if entry.dropped_by else 0
            if streak >= 8 and streak.bit_count() == 1:  # The warning repeats at each power of two.
                log.warning("The last %d groups were all dropped, the latest by %s.", streak, entry.dropped_by)


def _as_groups(members: list[list[Experience]]) -> list[Group]:
    """Return the episodes as one group, or as several if that would be too large to store."""
    if not (records := [record for episode in members for record in episode]):
        return []
    group_id = f"served-{secrets.token_hex(8)}"
    try:
        if len(records) > MAX_GROUP_RECORDS:
            raise StorageError(f"A group cannot hold {len(records):,} calls.")
        check_size(group_id, records)
    except StorageError as error:
        if len(members) == 1:
            log.warning("The episode %s is too large, and stays in pending_calls. %s", records[0].episode_id, error)
            return []
        return _as_groups(members[::2]) + _as_groups(members[1::2])
    return [Group(id=group_id, experiences=records)]
