"""Which answers are equal, and which answers of a task are refused."""

import json
from decimal import Decimal

import numpy as np
import pytest

from rollbook import Task
from rollbook.config.schema import Config, TaskSet
from rollbook.data.dataset import TaskDataset
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import ConfigError
from rollbook.explorer.rewards import math

CASES = [  # the task's answer, an equal answer, and a near miss
    # numbers, as datasets and spreadsheets write them
    (r"\$47", "47", "4.7"),
    (r"\$32,\!348", "32{,}348", "32"),
    ("€3.50", "3.5", "350"),
    ("1,500", "1500", "1.5"),
    ("1 234 567", "1,234,567", "1234"),
    ("0,5", "1/2", "5"),
    ("0,5", "5, 0", "5, 1"),
    ("1.5", "1{,}5", "15"),
    ("2.5", "2,5", "2, 5"),
    ("\uff14\uff12", "42", "24"),
    ("42", "\u0664\u0662", "4"),
    ("\u22125", "-5", "5"),
    ("1½", "1.5", "5.5"),
    ("8", "2³", "23"),
    (".35625", "0.35625", "35625"),
    ("025", "25", "250"),
    ("4.5e33", r"4.5 \times 10^{33}", r"4.5 \times 10^{32}"),
    ("1.00E+05", "10^5", "100001"),
    ("1e-05", "0.00001", "0"),
    (1e-05, "10^{-5}", "2e-05"),
    ("1.6e-19", r"16 \cdot 10^{-20}", "3.2e-19"),
    (27.0, "27", "27.01"),
    (0.1 + 0.2, "0.3", "0.31"),
    (Decimal("1.10"), "1.1", "1.11"),
    (np.float32(0.1), "0.1", "0.11"),
    (float("inf"), r"+\infty", r"-\infty"),
    (["204"], "204", "20"),
    ('["204"]', "204", "20"),
    ([1, 2], "2, 1", "1"),
    ("-1./3", r"-\frac13", r"\frac13"),
    ("np.arcsin(10/13)", r"\arcsin\frac{10}{13}", r"\arccos\frac{10}{13}"),
    ("twelve", "12", "20"),
    # tolerance
    (r"\frac{1}{3}", "0.333333", "0.33"),
    (r"\frac{1}{3}", r"0.\overline{3}", "0.333335"),
    (r"\sqrt{2}", "1.41421", "1.414"),
    (r"\pi", r"\pi \approx 3.14", "22/7"),
    ("20", r"19.9 \approx 20", r"20 \approx 21.0"),
    ("1000000", "1000000.0", "1000001"),
    ("123456.78", "123456.780", "123456.79"),
    ("0", r"\sin\pi", "10^{-40}"),
    ("2^{1009}", r"2 \cdot 2^{1008}", "2^{1009}+1"),
    ("2^{64}", "18446744073709551616", "18446744073709551617"),
    (r"\frac{1}{2^{200}}", "2^{-200}", "2^{-201}"),
    # units
    (r"10\%", "10", "1"),
    ("10%", "0.1", r"0.1\%"),
    ("0.25", r"25\%", r"0.25 \pi"),
    (r"90^\circ", r"90 \text{ degrees}", "9"),
    (r"864 \mbox{ inches}^2", "864", "864^2"),
    ("5 cm", r"5\,\mathrm{centimeters}", r"5\text{ m}"),
    ("9.8", r"9.8 \mathrm{~m} / \mathrm{s}^{2}", "9.8x"),
    ("9 (apples)", "9", "19 (apples)"),
    ("20 cm^2", "20 square centimeters", "20 cm^3"),
    (r"\approx 1.47", "1.47", "1.48"),
    ("$y_1=x$\n$y_2=2x$", "y_1 = x, y_2 = 2x", "y_1 = 3x, y_2 = 2x"),
    ("52_8", "52_{8}", "52_9"),
    ("6m", r"m \cdot 6", "6"),
    (r"\frac{37}{4} m", r"\frac{37m}{4}", r"\frac{37}{4} n"),
    ("3:30 pm", "3:30 p.m.", "3:30 am"),
    ("3:4", r"\frac34", "4:3"),
    ("2024-01-05", "2024-1-5", "2018"),
    # expressions
    ("5", r"\sqrt{25}", r"5\sqrt{7}"),
    ("6", "2(3)", "2 3"),
    (r"1\frac{4}{5}", "9/5", "4/5"),
    (r"\frac{\sqrt{3}}{3}", "1/sqrt(3)", "√3"),
    ("-2", r"\sqrt[3]{-8}", r"\sqrt{-4}"),
    ("6 - 5i", r"-5\mathrm{i}+6", "6+5i"),
    ("2i", "(1+i)^2", "2"),
    ("(a+5)(b+2)", "ab+2a+5b+10", "(a+2)(b+5)"),
    ("xy", "yx", "x"),
    ("3R^2", "3 R R", "3r^2"),
    ("|x|", r"\sqrt{x^2}", "x"),
    (r"\cot x", r"\frac{\cos x}{\sin x}", r"\tan x"),
    (r"\frac12", r"\sin 30^\circ", r"\sin 30"),
    (r"\lceil n/2 \rceil", r"\lfloor (n+1)/2 \rfloor", r"\lfloor n/2 \rfloor"),
    (r"\binom{2n}{n}", r"\frac{(2n)!}{(n!)^2}", r"\binom{2n}{n-1}"),
    (r"\frac{1}{3} E_{1}+\gamma", r"\gamma + E_1/3", r"\gamma + E_2/3"),
    ("55", r"\sum_{i=1}^{10} i", r"\sum_{i=1}^{9} i"),
    (r"\log_2 3", r"\frac{\ln 3}{\ln 2}", r"\log_3 2"),
    (r"\ln 2", r"\log 2", r"\log_{10} 2"),
    (r"\frac{\pi}{4}", r"\tan^{-1} 1", r"\tan 1"),
    (r"\sin 2x", r"2\sin x\cos x", r"2\sin x"),
    (r"\frac{x}{2}", "1/2 x", "1/2x"),
    ("512", "2^3^2", "(2^3)^2"),
    ("H2O", "H2O", "O2H"),
    ("red car", "Red car", "car red"),
    # relations and structures
    ("x=5", "5", "y=5"),
    ("5", "x = 5", "x > 5"),
    ("y = 2x + 3", "2x - y + 3 = 0", "y = 2x - 3"),
    ("5x - 7y + 4 = 0", "14y = 10x + 8", "0"),
    ("f(x)=2 x", "2x", "f(x) = x"),
    (r"k \geqslant 2", r"2 \le k", "k > 2"),
    (r"x \in [-2,7]", r"-2 \le x \le 7", "(-2, 7]"),
    (r"(-\infty, 2) \cup (3, \infty)", r"x > 3 \text{ or } x < 2", r"(-\infty, 2)"),
    (r"\left( 3, \frac{\pi}{2} \right)", "(3, π/2)", r"(\pi/2, 3)"),
    ("(12,102)", "(12, 102)", "12102"),
    ("(1, 2)", "x = 1, y = 2", "2, 1"),
    ("x=1, y=2", "(1,2)", "x=2, y=1"),
    ("1,-2", r"\{-2, 1\}", "1, -2, 3"),
    ("$69$,$84$", r"84 \text{ and } 69", "69"),
    (r"1 \pm \sqrt{19}", r"1-\sqrt{19}, 1+\sqrt{19}", r"1+\sqrt{19}"),
    (r"\begin{pmatrix} 1/5 \\ -2 \end{pmatrix}", "(0.2, -2)", "(-2, 0.2)"),
    (
        r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}",
        r"\begin{bmatrix}1&2\\3&4\end{bmatrix}",
        r"\begin{bmatrix}1&3\\2&4\end{bmatrix}",
    ),
    # choices and words
    (r"\text{(C)}", "C", "D"),
    ("E", "(E)", "2.718281828"),
    ("ABC", "A, B, C", "ACB"),
    ("yes", r"\text{Yes}", "sey"),
    ("no", "No.", "on"),
    (True, "true", "false"),
    (r"\text{Evelyn}", "evelyn", "Evelny"),
    ("New York", "new york", "York New"),
    ("None", r"\text{no solution}", "0"),
    ("北京", "北京", "京北"),
    # worked solutions
    ("Half of 36 is 18.\n#### 1,018", "1018", "36"),
    (r"First $\boxed{2}$ fails, and adding one gives $\boxed{3}$.", "3", "2"),
    ("No. Consider $x+y=2$ and $x+y=1$.", "no", "1"),
    ("She has 18 apples.", "18", "8"),
]


@pytest.mark.parametrize(("answer", "equal", "near_miss"), CASES)
def test_the_whole_answer_is_compared(answer, equal, near_miss):
    for form in (r"So $\boxed{%s}$.", "<answer>%s</answer>", "Answer: %s", "#### %s"):
        assert [math(form % text, Task(answer=answer)) for text in (equal, near_miss)] == [1, 0], form


def test_a_tolerance_replaces_the_rules_for_rounding():
    task = Task(answer="1.6e-19")
    assert [math(text, task, tolerance=0.01) for text in ("1.602e-19", "1.7e-19")] == [1, 0]
    assert math("0.3333333", Task(answer="1/3"), tolerance=0) == 0


UNUSABLE = [None, "", " ", float("nan"), "NaN", "n/a", "N/A", "#N/A", "#DIV/0!", "null", "-", "?", "$$", [], "[]"]
UNUSABLE += [
    {"value": 1},
    "Some working.\n####",
    r"\boxed{}",
    r"\text{n/a}",
    "It goes on and on without a result. " * 9,
]


@pytest.mark.parametrize("answer", UNUSABLE, ids=lambda answer: repr(answer)[:20])
def test_an_answer_that_can_never_match_is_refused_by_row(tmp_path, answer):
    rows = [{"question": "1 + 1?", "answer": "2"}, {"question": "2 + 2?", "answer": answer}]
    (path := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def read(**explorer):
        return RunDatasets.read(Config(run_dir=tmp_path, model={"path": "m"}, tasks={"path": path}, explorer=explorer))

    with pytest.raises(ConfigError, match=r"tasks\.jsonl, line 2: .*answer"):
        read()
    assert len(read(reward={"name": "llm_judge", "url": "http://localhost", "model": "m"}).train) == 2
    with pytest.raises(ValueError, match="answer"):
        math("n/a", Task(answer=answer))


def test_a_semicolon_csv_has_decimal_commas_in_the_math_rewards_answers_only(tmp_path):
    (path := tmp_path / "a.csv").write_text("question;answer\n1,5;0,5\nb;1,500\nc;1.500\n")
    tasks = TaskDataset(TaskSet(name="a", path=path), uses_math_reward=True)
    assert [(task.prompt, task.answer) for task in tasks] == [("1,5", "0.5"), ("b", "1.500"), ("c", "1500")]
    assert TaskDataset(TaskSet(name="a", path=path))[0].answer == "0,5"
