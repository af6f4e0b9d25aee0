"""The HTTP client of `llm_judge`. It handles rate limits, backoff, reasoning models' parameters and the API key."""

import email.utils
import http.client
import json
import logging
import os
import random
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from typing import Any

from rollbook.errors import ConfigError
from rollbook.utils.concurrency import PermanentFailure

log = logging.getLogger(__name__)

FIRST_BACKOFF = 0.5  # It is in seconds, and doubles with each retry.
MAX_BACKOFF = 60.0
MAX_RETRY_AFTER = 600.0  # An endpoint that asks for a longer pause has run out of quota, and calls fail meanwhile.
MAX_BODY_BYTES = 2**24
EXCERPT_CHARACTERS = 300
KEY_FRAGMENT_LENGTH = 6  # Any run of this many characters of the key is redacted, as endpoints echo parts of it.


@dataclass(frozen=True)
class _Response:
    status: int | None  # It is None if no HTTP response arrived, and `body` then says why.
    body: str
    retry_after: float | None = None


class JudgeClient:
    """Requests chat completions. Threads share one client, so that a `Retry-After` pauses them all.

    An endpoint may echo the API key. So its text reaches an error message only through `excerpt`, and no library's
    exception is chained.
    """

    def __init__(
        self, url: str, parameters: dict[str, object], api_key_env: str | None, timeout: float, retries: int
    ) -> None:
        self._url, self._parameters = f"{url.rstrip('/')}/chat/completions", parameters
        self._api_key_env, self._timeout, self._retries = api_key_env, timeout, retries
        self._paused_until = 0.0  # a time on the monotonic clock
        self._has_answered = False  # Until it is true, a failed connection means a wrong URL, not an outage.

    def complete(self, prompt: str) -> dict[str, Any]:
        """Request a chat completion, retrying transient errors, and return its first choice."""
        parameters, retries = self._parameters, 0
        while True:
            self._wait_out_pause()
            response = self._post(parameters | {"messages": [{"role": "user", "content": prompt}]})
            if response.status == 200:
                self._parameters = parameters
                return self._first_choice(response.body)
            if (accepted := _accepted_parameters(parameters, response)) != parameters:
                parameters = accepted
                continue
            outcome = f"answered {response.status}" if response.status else "did not answer"
            problem = f"{self._url} {outcome}: {self.excerpt(response.body)}"
            self._raise_unless_transient(response.status, problem)
            if response.retry_after is not None:
                self._pause(response.retry_after, problem)
            if retries == self._retries:
                raise ConnectionError(problem)
            time.sleep(min(FIRST_BACKOFF * 2**retries, MAX_BACKOFF) * random.uniform(0.75, 1.25))
            retries += 1

    def excerpt(self, text: str, end: bool = False) -> str:
        """Quote the start or the end of the endpoint's text for an error message, with the API key redacted."""
        return repr(redact(text[-EXCERPT_CHARACTERS:] if end else text[:EXCERPT_CHARACTERS], self._key()))

    def _raise_unless_transient(self, status: int | None, problem: str) -> None:
        if status == 401:
            source = f"Check the key in {self._key_variable()}" if self._api_key_env else "Set its api_key_env"
            raise ConfigError(f"The judge at {problem}. {source}.")
        if status is None and not self._has_answered:
            raise ConnectionError(problem)
        if status is not None and status < 500 and status not in (408, 409, 429):
            raise PermanentFailure(problem)

    def _pause(self, seconds: float, problem: str) -> None:
        now = time.monotonic()
        if self._paused_until <= now and seconds >= 1:
            log.warning("The judge is paused for %.0f s, because %s", seconds, problem)
        self._paused_until = max(self._paused_until, now + seconds)

    def _wait_out_pause(self) -> None:
        while (remaining := self._paused_until - time.monotonic()) > 0:
            if remaining > MAX_RETRY_AFTER:
                raise PermanentFailure(f"{self._url} has asked for no requests in the next {remaining:.0f} s")
            time.sleep(remaining)

    def _post(self, body: dict[str, object]) -> _Response:
        request = urllib.request.Request(self._url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if key := self._key():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            try:
                response = urllib.request.urlopen(request, timeout=self._timeout)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                self._has_answered = True
                text = response.read(MAX_BODY_BYTES).decode(errors="replace")
                return _Response(response.status, text, _retry_delay(response.headers["Retry-After"]))
        except TimeoutError:
            raise TimeoutError(f"{self._url} sent no answer within the judge's timeout, {self._timeout:g} s") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            return _Response(None, str(error))

    def _first_choice(self, body: str) -> dict[str, Any]:
        try:
            choice: dict[str, Any] = json.loads(body)["choices"][0]
            if isinstance(choice["message"], dict):
                return choice
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise ValueError(f"{self._url} did not answer with a chat completion: {self.excerpt(body)}")

    def _key(self) -> str:
        if not self._api_key_env:
            return ""
        if not (key := os.environ.get(self._api_key_env, "").strip()):
            raise ConfigError(f"The judge needs a key in {self._key_variable()}, which is not set.")
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"The key in {self._key_variable()} holds a line break or a character outside ASCII.")
        return key

    def _key_variable(self) -> str:
        """Return the key variable's name for a message. One that is not upper case may be the key, and is hidden."""
        name = self._api_key_env or ""
        return name if name.isupper() else "the environment variable that api_key_env names"


def redact(text: str, key: str) -> str:
    """Replace the key and its fragments with `[redacted]`, also where JSON or a URL has escaped them."""
    if not key:
        return text
    size = min(KEY_FRAGMENT_LENGTH, len(key))
    forms = (key, json.dumps(key)[1:-1].replace("/", "\\/"), urllib.parse.quote(key, safe=""))
    fragments = {form[start : start + size] for form in forms for start in range(len(form) - size + 1)}
    pieces: list[str] = []
    end = 0
    for start in range(len(text)):
        if text[start : start + size] in fragments:
            if start > end or not pieces:
                pieces.append(f"{text[end:start]}[redacted]")
            end = start + size
    return "".join(pieces) + text[end:]


def _accepted_parameters(parameters: dict[str, object], response: _Response) -> dict[str, object]:
    """Adjust the parameters that a reasoning model refused: drop `temperature`, and rename `max_tokens`."""
    accepted = dict(parameters)
    if response.status in (400, 422):
        if "temperature" in response.body.lower():
            accepted.pop("temperature", None)
        if "max_tokens" in response.body and "max_tokens" in accepted:
            accepted["max_completion_tokens"] = accepted.pop("max_tokens")
    return accepted


def _retry_delay(retry_after: str | None) -> float | None:
    """Return the delay that a `Retry-After` header asks for. It holds a number of seconds or an HTTP date."""
    if retry_after is None:
        return None
    if date := email.utils.parsedate_tz(retry_after):
        return email.utils.mktime_tz(date) - time.time()
    try:
        return float(retry_after)
    except ValueError:
        return None
