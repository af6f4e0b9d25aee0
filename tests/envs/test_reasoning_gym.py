"""Reasoning Gym's tasks and scorers, on the real package."""

import re
from importlib import resources
from pathlib import Path

import pytest

from rollbook import Task, plugins
from rollbook.envs import reasoning_gym as adapter
from rollbook.errors import ConfigError
from tests.records import read_tasks

pytestmark = pytest.mark.slow


def read(dataset, count=1, **options):
    return list(read_tasks({"name": "reasoning_gym", "dataset": dataset, "count": count, **options}))


@pytest.fixture(scope="module")
def score():
    yield plugins.build("reward", "reasoning_gym")
    adapter._worker.close()


@pytest.mark.parametrize("dataset", ["chain_sum", "arc_1d", "rearc", "countdown", "n_queens", "spell_backward"])
def test_tasks_and_scores_are_the_packages_own(dataset, score):
    import reasoning_gym

    reference = reasoning_gym.create_dataset(dataset, seed=0, size=4)
    for number, task in enumerate(read(dataset, count=2, first=2), 2):
        entry = reference[number]
        assert task.prompt == f"{entry['question'].strip()}\n\n{adapter.INSTRUCTION}"
        assert score(f"<answer>no</answer> I mean <answer>\n{entry['answer']}\n</answer>", task) == 1
        wrong = entry["answer"][:-1].strip()
        assert score(wrong, task) == (reference.score_answer(wrong, entry) if wrong else 0)


def test_levels_take_turns_and_hold_only_their_own_difficulty():
    tasks = read("chain_sum", count=20, levels=[0, 3], max_digits=4, min_digits=4)
    shapes = {(task.row["level"], len(re.findall(r"\b\d{4}\b", task.prompt))) for task in tasks}
    assert shapes == {(0, 2), (3, 5)} and [task.row["level"] for task in tasks[:3]] == [0, 3, 0]


def test_an_answer_in_the_thinking_or_one_that_breaks_the_scorer_earns_nothing(score):
    [task] = read("prime_factorization")
    assert score(f"<think><answer>{task.answer}</answer></think>No idea", task, content="No idea") == 0


@pytest.mark.parametrize("dataset", sorted(adapter.EVALUATED_AS_FORMULAS | adapter.EVALUATED_AS_LITERALS))
def test_an_answer_never_runs_as_code(dataset, score, tmp_path):
    [task], code = read(dataset), f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert [score(answer, task) for answer in (code, f"[{code}]", f'sin("{code}")', "oracle_answer")] == [0] * 4
    assert not (tmp_path / "ran").exists()
    assert score(task.answer.replace(" + ", "  +  "), task) == 1


def test_every_scorer_that_evaluates_its_answer_is_known():
    evaluates = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    sources = Path(str(resources.files("reasoning_gym"))).rglob("*.py")
    names = {source.stem for source in sources if evaluates.search(source.read_text())}
    assert names == adapter.EVALUATED_AS_FORMULAS | adapter.EVALUATED_AS_LITERALS


def test_an_answer_that_stalls_the_scorer_scores_0(score):
    [task] = read("countdown")
    assert adapter.Scorer(timeout=0.2)("9**9**9**9", task) == 0


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        ("chainsum", {}, "Did you mean 'chain_sum'"),
        ("chain_sum", {"max_term": 3}, "Did you mean 'max_terms'"),
        ("chain_sum", {"levels": [99]}, "levels 0 to 10"),
        ("chain_sum", {"seed": 1}, "count and first"),
        ("chain_sum", {"min_terms": 0}, "min_terms must be positive"),
    ],
)
def test_bad_options_are_refused(dataset, options, cause):
    with pytest.raises(ConfigError, match=cause):
        read(dataset, **options)


def test_the_scorer_refuses_other_tasks(score):
    with pytest.raises(ConfigError, match="only tasks of the reasoning_gym source"):
        score("2", Task(prompt="1 + 1", answer="2"))
