"""Measure how often the `math` reward accepts right answers and rejects wrong ones, on public sets.

    python -m benchmarks.math_agreement DATA [--sets math500 olympiadbench] [--grader math-verify] [--show]

DATA is the folder `evaluation/data` of github.com/QwenLM/Qwen2.5-Math, with two additions: MATH-500 as
`math500/test.jsonl`, and `example_model_solutions.jsonl` of github.com/openai/grade-school-math as
`gsm8k/model_solutions.jsonl`. docs/math_reward.md describes the method.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from benchmarks.measuring import print_table
from rollbook import Task
from rollbook.explorer.rewards import math

Row = dict[str, Any]
FORMATS = {
    "boxed": "Therefore, the result is\n\\[\n\\boxed{%s}\n\\]",
    "tags": "<answer>%s</answer>",
    "line": "Answer: %s",
    "hashes": "#### %s",
    "statement": "Putting this together, we get $%s$.",
}
WORKING = "<think>\nA first try gives \\boxed{%s}. Let me check.\n</think>\n\nThere are 2 cases, and 3 + 4 = 7.\n\n"


@dataclass(frozen=True)
class Case:
    task: Task
    response: str
    is_right: bool
    group: str = ""  # the format


def last_box(solution: str) -> str:
    text, depth = solution.rpartition("\\boxed{")[2], 1
    for position, character in enumerate(text):
        if (depth := depth + (character == "{") - (character == "}")) == 0:
            return text[:position]
    return text


# Each function returns a row's question, and its answer as the set writes it.
SETS: dict[str, Callable[[Row], tuple[str, Any]]] = {
    "gsm8k": lambda row: (row["question"], row["answer"]),
    "math500": lambda row: (row["problem"], row["answer"]),
    "minerva_math": lambda row: (row["problem"], last_box(row["solution"])),
    "olympiadbench": lambda row: (row["question"], row["final_answer"]),
    "aime24": lambda row: (row["problem"], row["answer"]),
    "amc23": lambda row: (row["problem"], row["answer"]),
    "aqua": lambda row: ("\n".join([row["question"], *row["options"]]), row["correct"]),
    "college_math": lambda row: (row["question"], row["answer"]),
    "gaokao2023en": lambda row: (row["question"], row["answer"]),
    "carp_en": lambda row: (row["content"], row["answer"]),
    "gaokao_math_cloze": lambda row: (row["question"], row["answer"]),
    "svamp": lambda row: (f"{row['Body']} {row['Question']}", row["Answer"]),
    "asdiv": lambda row: (f"{row['body']} {row['question']}", row["answer"]),
}


def as_written(answer: Any) -> str:
    """Return the answer as a model would box it: without the solution, the dollar delimiters or a full stop."""
    text = ", ".join(answer) if isinstance(answer, list) else str(answer).rpartition("####")[2]
    return " ".join(re.sub(r"(?<!\\)\$", "", text).split()).rstrip(".")


def restyled(answer: str) -> str:
    """Return the same value in another notation. These rules share no code with the reward."""
    if re.fullmatch(r"-?[1-9]\d{3,}", answer):
        return f"{int(answer):,}"
    if re.fullmatch(r"-?\d+(\.0)?", answer):
        return str(int(float(answer))) if "." in answer or answer.startswith("0") else f"{answer}.0"
    if match := re.fullmatch(r"(-?[\d.]+)e(-?\d+)", answer):
        return rf"{match[1]} \times 10^{{{match[2]}}}"
    if re.fullmatch(r"-?\d*\.\d+", answer):
        value = Fraction(answer)
        return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    if match := re.fullmatch(r"(-?)\\d?frac\{(\d+)\}\{(\d+)\}", answer):
        return f"{match[1]}{match[2]}/{match[3]}"
    if match := re.fullmatch(r"(\d+) ?\\sqrt\{(\d+)\}", answer):
        return rf"\sqrt{{{int(match[1]) ** 2 * int(match[2])}}}"
    match = re.fullmatch(r"([^-+=,()<>:]+)\+([^-+=,()<>:]+)", answer)
    if match and all(term.count("{") == term.count("}") for term in match.groups()):
        return f"{match[2].strip()} + {match[1].strip()}"
    if re.fullmatch(r"-?\d{1,2}(, ?-?\d{1,2})+", answer):
        return ", ".join(reversed(re.split(", ?", answer)))
    if match := re.fullmatch(r"([\d./]+) \([A-Za-z ]{3,}\)", answer):
        return match[1]
    if re.fullmatch("[A-E]", answer):
        return f"({answer})"
    answer = re.sub(r"^[a-z] ?= ?(?=[^=,]*$)|\\left|\\right|\^\{?\\circ\}?$|\\\$", "", answer)
    return re.sub(r"\^\{(\d)\}(?!\d)", r"^\1", answer).replace(r"\frac", r"\dfrac")


def near_misses(answer: str, rng: random.Random) -> list[str]:
    """Return wrong answers: one with a changed digit, and one with a wrong sign, factor or order of magnitude."""
    if re.fullmatch(r"(\\text\{)?\(?[A-E]\)?\}?", answer):
        return [re.sub("[A-E]", lambda letter: "BCDEA"["ABCDE".index(letter[0])], answer)]
    misses = []
    if digits := list(re.finditer(r"\d", re.split(r"\\text|\\mbox|\\mathrm", answer)[0])):
        digit = rng.choice(digits)
        changed = "8" if digit[0] == "9" else str(int(digit[0]) + 1)
        misses.append(answer[: digit.start()] + changed + answer[digit.end() :])
    if re.fullmatch(r"-?[\d.]+(e-?\d+)?", answer) and float(answer):
        value = float(answer)
        misses.append(rng.choice([f"{-value:.12g}", rf"{answer}\sqrt{{7}}", f"{value * 10:.12g}"]))
    elif re.search(r"[\w}]\s?\+", answer) and r"\infty" not in answer:
        misses.append(answer.replace("+", "-", 1))
    elif match := re.fullmatch(r"(\\text\{)?([A-Za-z]{3,})\}?", answer):
        misses.append(answer.replace(match[2], match[2][::-1]))
    return misses


def constructed_cases(name: str, rows: list[Row]) -> Iterator[Case]:
    """Yield right and wrong responses. While thinking, a right one abandons a wrong answer, and vice versa."""
    rng = random.Random(name)
    tasks = [Task(prompt=prompt, answer=answer) for prompt, answer in map(SETS[name], rows)]
    for task in tasks:
        answer = as_written(task.answer)
        wrong = near_misses(answer, rng)
        other = as_written(rng.choice(tasks).answer)
        if set(re.findall("[1-9]", other)) != set(re.findall("[1-9]", answer)):
            wrong.append(other)
        right = dict.fromkeys([answer, restyled(answer)])
        for text, is_right in [(text, True) for text in right] + [(text, False) for text in wrong]:
            working = WORKING % ((wrong or ["0"])[0] if is_right else answer)
            for format_name, template in FORMATS.items():
                yield Case(task, working + template % text, is_right, format_name)


def gsm8k_responses(rows: list[Row]) -> Iterator[Case]:
    """Yield GPT-3's solutions with the publisher's labels."""
    for row in rows:
        task = Task(prompt=row["question"], answer=row["ground_truth"])
        for attempt in row.values():
            if isinstance(attempt, dict):
                yield Case(task, attempt["solution"], attempt["is_correct"])


def gsm8k_unmarked(rows: list[Row]) -> Iterator[Case]:
    """Yield the same solutions without their last line, `A: 18`, so that they end in free prose."""
    for case in gsm8k_responses(rows):
        yield Case(case.task, case.response.partition("\nA: ")[0], case.is_right)


def qwen_responses(rows: list[Row]) -> Iterator[Case]:
    """Yield Qwen2.5-Math's solutions to MATH problems, labelled by its authors' grader."""
    for row in rows:
        for response, is_right in zip(row["code"], row["score"], strict=True):
            yield Case(Task(prompt=row["question"], answer=row["solution"]), response, is_right)


REAL_RESPONSES = {
    "gsm8k_responses": ("gsm8k/model_solutions.jsonl", gsm8k_responses),
    "gsm8k_unmarked": ("gsm8k/model_solutions.jsonl", gsm8k_unmarked),
    "qwen_responses": ("eval_rm_maj_example/math_cot_100.jsonl", qwen_responses),
}


def math_verify_reward(response: str, task: Task) -> float:
    """Score with math-verify's default settings, giving it the answer in a box."""
    from math_verify import parse, verify

    answer = str(task.answer)
    answer = last_box(answer) if "\\boxed" in answer else as_written(task.answer).rpartition(" A: ")[2]
    return float(verify(parse(f"\\boxed{{{answer}}}"), parse(response)))


def measure(name: str, data: Path, grader: Callable[[str, Task], float], show: bool) -> list[str]:
    path, make_cases = REAL_RESPONSES.get(name) or (f"{name}/test.jsonl", lambda rows: constructed_cases(name, rows))
    rows = [json.loads(line) for line in (data / path).read_text().split("\n") if line]
    total: Counter[tuple[bool, str]] = Counter()
    agreed: Counter[tuple[bool, str]] = Counter()
    refused = set()
    for case in make_cases(rows):
        try:
            is_accepted = bool(grader(case.response, case.task))
        except ValueError:  # A rejected reference answer counts against the reward.
            refused.add(case.task.prompt)
            is_accepted = False
        for key in {(case.is_right, ""), (case.is_right, case.group)}:
            total[key] += 1
            agreed[key] += is_accepted == case.is_right
        if show and is_accepted != case.is_right:
            ending = case.response.rpartition("7.\n\n")[2][-150:]
            print(name, "rejected" if case.is_right else "accepted", repr(case.task.answer)[-150:], repr(ending))
    shares = {key: agreed[key] / count for key, count in total.items()}
    cells = [f"{shares[is_right, '']:.2%} of {total[is_right, '']:,}" for is_right in (True, False)]
    by_format = [
        f"{shares[True, key]:.1%} / {shares[False, key]:.1%}" if (True, key) in shares else "" for key in FORMATS
    ]
    return [name, f"{len(rows):,}", str(len(refused)), *cells, *by_format]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=[*SETS, *REAL_RESPONSES], default=[*SETS, *REAL_RESPONSES])
    parser.add_argument("--grader", choices=["math", "math-verify"], default="math")
    parser.add_argument("--show", action="store_true", help="print every disagreement")
    arguments = parser.parse_args()
    grader = math if arguments.grader == "math" else math_verify_reward
    rows = [measure(name, arguments.data, grader, arguments.show) for name in arguments.sets]
    print_table(["set", "rows", "refused", "right accepted", "wrong rejected", *FORMATS], rows)


if __name__ == "__main__":
    main()
