"""Warn as soon as most responses end inside their thinking, because the model then never gives an answer to score."""

import logging
from collections import deque
from collections.abc import Sequence

from rollbook.explorer.episode import Episode

log = logging.getLogger(__name__)

MIN_EPISODES = 4
WINDOW = 64  # The share is taken over this many of the latest episodes.


class ThinkingMonitor:
    def __init__(self, max_response_tokens: int) -> None:
        self._max_response_tokens = max_response_tokens
        self._unclosed: deque[bool] = deque(maxlen=WINDOW)
        self._has_warned = False

    def observe(self, episodes: Sequence[Episode]) -> None:
        """Count the episodes' last responses, and warn at most once."""
        last_records = (episode.records[-1] for episode in episodes if episode.records)
        self._unclosed.extend("unclosed_thinking" in record.info for record in last_records)
        count, total = sum(self._unclosed), len(self._unclosed)
        if self._has_warned or total < MIN_EPISODES or 2 * count <= total:
            return
        self._has_warned = True
        log.warning(
            "%d of the last %d responses ended inside their thinking, without an answer. Raise "
            "model.max_response_tokens (now %d), or make the model think less with model.chat_template_kwargs, "
            "such as {enable_thinking: false} or {reasoning_effort: low}.",
            count,
            total,
            self._max_response_tokens,
        )
