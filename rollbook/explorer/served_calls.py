"""Answer the calls of free-running agents. A call is committed to the buffer before its response is sent."""

import asyncio
import dataclasses
import weakref
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from rollbook.buffer.serialization import CorruptPayload
from rollbook.config import Config
from rollbook.coordinator.workers import Worker
from rollbook.engines.base import LanguageEngine
from rollbook.errors import ConfigError, EngineLost, StorageError
from rollbook.explorer.call_tree import CallTree
from rollbook.explorer.recorded_call import RecordedCall
from rollbook.explorer.session import SamplingConfig
from rollbook.serving import episodes
from rollbook.serving.access import ServerKey, hash_key
from rollbook.serving.backend import Call, Completion, Refusal
from rollbook.serving.episode_routes import check_name, new_episode_id
from rollbook.serving.episodes import StoredCall, StoredEpisode
from rollbook.utils.text import sanitize_text

EPISODE_HEADER = "rollbook-episode"
CACHED_PER_SLOT = 2  # Idle episodes in memory, for each of `explorer.concurrency`. Others are read back when needed.


class EngineGate:
    """Lets calls use the engine, unless it is asleep or lacks its weights. It starts closed."""

    def __init__(self, concurrency: int) -> None:
        self.failure: Exception | None = None  # an error of the engine, which must end the explorer
        self._slots = asyncio.Semaphore(concurrency)
        self.running = 0
        self._is_open = asyncio.Event()

    def open(self) -> None:
        self._is_open.set()

    def close(self) -> None:
        """Make new calls wait. The running ones go on."""
        self._is_open.clear()

    @asynccontextmanager
    async def enter(self) -> AsyncIterator[None]:
        async with self._slots:
            while not self._is_open.is_set():
                await self._is_open.wait()
            self.running += 1
            try:
                yield
            except (ConfigError, EngineLost) as error:
                self.failure = error
                raise
            finally:
                self.running -= 1


@dataclasses.dataclass(frozen=True)
class _Shared:
    """What all the episodes of one server have in common."""

    worker: Worker
    gate: EngineGate
    timeout: float
    started_at: float  # by the database's clock


class EpisodeBackend:
    """Finds the episode that a request's key or header names."""

    def __init__(
        self, config: Config, worker: Worker, engine: LanguageEngine, gate: EngineGate, server_key: ServerKey
    ) -> None:
        self.model_name = str(config.model.path)
        self._config, self._worker, self._engine = config, worker, engine
        self._shared = _Shared(worker, gate, config.serve.episode_timeout, worker.storage.read(episodes.now))
        self._server_key, self._sampling = server_key, SamplingConfig.of(config, evaluating=False)
        # An episode stays in `_in_memory` while a request holds it, so that no episode ever has two call trees.
        self._in_memory: weakref.WeakValueDictionary[str, DurableEpisode] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[str, DurableEpisode] = OrderedDict()

    async def episode(self, key: str, headers: Mapping[str, str]) -> "DurableEpisode":
        read = self._worker.storage.read
        if self._server_key.accepts(key, headers):
            if (episode_id := _named_episode(headers)) is None:
                return self._new(new_episode_id(), None)
            return self._cached(episode_id, await asyncio.to_thread(read, episodes.find, episode_id))
        if not (stored := await asyncio.to_thread(read, episodes.find_by_key, hash_key(key))):
            raise Refusal("The API key is neither the server's nor an episode's.", 401, "invalid_api_key")
        if _named_episode(headers) not in (None, stored.id):
            raise Refusal("An episode's key cannot name another episode.", 403, "permission_denied")
        return self._cached(stored.id, stored)

    def _new(self, episode_id: str, task_id: str | None) -> "DurableEpisode":
        tree = CallTree(self._engine, self._sampling, task_id, episode_id)
        return DurableEpisode(episode_id, tree, self._shared)

    def _cached(self, episode_id: str, stored: StoredEpisode | None) -> "DurableEpisode":
        episode = self._in_memory.get(episode_id) or self._new(episode_id, stored.task_id if stored else None)
        if stored and (stored.reward is not None or stored.status == episodes.GROUPED):
            episode.ended = stored
        self._in_memory[episode_id] = self._recent[episode_id] = episode
        self._recent.move_to_end(episode_id)
        if len(self._recent) > CACHED_PER_SLOT * self._config.explorer.concurrency:
            self._recent.popitem(last=False)
        return episode


class DurableEpisode:
    """Keeps one episode's call tree and its rows in the `calls` table the same."""

    def __init__(self, episode_id: str, tree: CallTree, shared: _Shared) -> None:
        self.ended: StoredEpisode | None = None
        self._id, self._tree, self._shared = episode_id, tree, shared
        self._worker, self._timeout = shared.worker, shared.timeout
        self._lock = asyncio.Lock()
        self._is_loaded = False
        self._stored_ids: set[str] = set()
        self._receivers: Counter[str] = Counter()  # by call, the requests that got it. A retry shares its first try's.
        self._may_be_unanswered: set[str] = set()  # calls that an earlier server stored, and maybe died before sending

    async def complete(self, call: Call) -> Completion:
        if self.ended:
            raise episodes.has_ended(self.ended)
        await self._load()
        async with self._shared.gate.enter():
            completion = await self._tree.complete(dataclasses.replace(call, is_retry=self._is_retry(call)))
        self._receivers[completion.id] += 1
        if completion.id not in self._may_be_unanswered:
            self._may_be_unanswered.clear()
        self._may_be_unanswered.discard(completion.id)
        storing = asyncio.ensure_future(self._store())
        try:
            await asyncio.shield(storing)
        except BaseException:
            await asyncio.gather(storing, return_exceptions=True)  # A commit that has begun cannot be cancelled.
            await self.discard(completion.id)
            raise
        return completion

    async def discard(self, completion_id: str) -> None:
        self._receivers[completion_id] -= 1
        async with self._lock:
            call = self._tree.calls.get(completion_id)
            is_discarded = not self._receivers[completion_id] and self._tree.discard(completion_id)
            if call and is_discarded and completion_id in self._stored_ids:
                is_truncated = bool(call.record.truncate_status)
                self._stored_ids.remove(completion_id)
                await self._worker.write(episodes.delete_call, self._id, completion_id, is_truncated, self._timeout)

    async def count_tokens(self, call: Call) -> int:
        await self._load()
        return await self._tree.count_tokens(call)

    def _is_retry(self, call: Call) -> bool:
        """A client that retries by itself does not say so. After a restart, any repeated request may be a retry."""
        return call.is_retry or bool(self._may_be_unanswered)

    async def _load(self) -> None:
        async with self._lock:
            if self._is_loaded:
                return
            calls, self._may_be_unanswered = await asyncio.to_thread(self._read_calls)
            for call in calls:
                self._tree.add(call)
            self._stored_ids = {call.id for call in calls}
            self._receivers.update(self._stored_ids)
            self._is_loaded = True

    def _read_calls(self) -> tuple[list[RecordedCall], set[str]]:
        """Return the stored calls, and the ids of those that an earlier server stored and no other call continues."""
        read = self._worker.storage.read
        try:
            calls = unpack_calls(read(episodes.calls_of, self._id))
        except CorruptPayload as error:
            raise StorageError(f"A call of the episode {self._id} is corrupt: {error}.") from error
        earlier = read(episodes.calls_before, self._id, self._shared.started_at) if calls else set()
        return calls, earlier - {call.parent.id for call in calls if call.parent}

    async def _store(self) -> None:
        """Commit every call that the buffer lacks. Taking them in turn order stores each parent before its children."""
        async with self._lock:
            if new_calls := [call for call in self._tree.calls.values() if call.id not in self._stored_ids]:
                rows = list(map(_as_row, new_calls))
                await self._worker.write(episodes.put_calls, self._id, rows, self._tree.is_truncated, self._timeout)
                self._stored_ids.update(call.id for call in new_calls)


def _named_episode(headers: Mapping[str, str]) -> str | None:
    """Return the id of the episode that a request's header names, if it has that header."""
    if EPISODE_HEADER not in headers:
        return None
    try:
        return check_name(headers[EPISODE_HEADER].encode("latin-1").decode())  # Starlette reads headers as Latin-1.
    except UnicodeError:
        raise Refusal("The header Rollbook-Episode must be UTF-8 text.") from None


def unpack_calls(rows: Sequence[StoredCall]) -> list[RecordedCall]:
    """Rebuild an episode's calls from its rows, which are in turn order. Raise CorruptPayload if one is damaged."""
    calls: dict[str | None, RecordedCall] = {}
    for row in rows:
        if row.parent and row.parent not in calls:
            raise CorruptPayload("the call that it continues is missing")
        calls[row.id] = RecordedCall.unpack(
            row.id, calls.get(row.parent), row.digest, row.prompt, row.response, row.data
        )
    return list(calls.values())


def _as_row(call: RecordedCall) -> StoredCall:
    record = call.record
    return StoredCall(
        id=call.id,
        turn=record.turn,
        parent=call.parent.id if call.parent else None,
        digest=call.digest,
        policy_version=record.policy_version,
        prompt=sanitize_text(record.prompt),
        response=sanitize_text(record.response),
        data=call.pack(),
    )
