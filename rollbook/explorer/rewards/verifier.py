"""The process behind the `math` reward: a line of JSON in, a verdict out, until its input closes."""

import decimal
import functools
import json
import logging
import re
import signal
import sys
from typing import Any

from math_verify import parse, verify

_MARKED = re.compile(r"####[ \t]*([-+$\\(]*\.?\d[^\n]*)\s*$")  # a last line in GSM8K's form, not a Markdown heading
_SEPARATED = re.compile(r"(?<![\d,.])\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)")


def judge(answer: object, response: str) -> bool | None:
    """None if the answer itself cannot be read."""
    gold = _gold(format(decimal.Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer))
    if not gold:
        return None
    marked = _MARKED.search(response)
    found = parse(marked[1] if marked and "\\boxed" not in response else response, parsing_timeout=None)
    return bool(verify(gold, found, timeout_seconds=None))


@functools.lru_cache(4096)
def _gold(answer: str) -> Any:
    answer = answer.rpartition("####")[2].strip()
    if _SEPARATED.fullmatch(number := answer.lstrip("-$").partition(".")[0]):
        answer = answer.replace(number, re.sub(r"\D", "", number))
    is_prose = "\\boxed" in answer or "$" in answer or re.search(r"(?<![\\{\w])[A-Za-z]{3,}\s", answer)
    return parse(answer if is_prose else f"\\boxed{{{answer}}}", parsing_timeout=None)


def main() -> None:
    logging.disable(logging.WARNING)  # math-verify warns that its own time limits are off
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    judge("\\frac{1}{2}", "$0.5$")  # the parser's slow first use does not count against a reply
    for line in sys.stdin:
        answer, response, timeout = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, timeout)  # there is no handler, so the system ends this process
        verdict = judge(answer, response)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
