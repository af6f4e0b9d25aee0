"""Which of the values in a response is its final answer."""

import random

import pytest

from rollbook import Task
from rollbook.explorer.rewards import math

ANSWERS_41 = [
    "41",
    "**41**",
    r"\boxed{41}",
    r"$\boxed 41$",
    r"\fbox{41}",
    "<answer>41</answer>",
    "<answer>\n41\n</answer>\nThat took 40 steps.",
    "<answer>41",
    r"<answer>The total is \boxed{41}.</answer>",
    "<answer>We have 40 + 1.\nSo the total is 41.</answer>",
    "<answer>40</answer><answer>41</answer>",
    "Answer: 41",
    "ANSWER: $41$",
    "**Answer:** 41 apples",
    "**Final Answer**: **41**.",
    "### Final Answer\n\n41\n\nThat is 40 more than one.",
    "Final answer:\n\\[\n41\n\\]",
    "Final Answer: The final answer is $41$. I hope it is correct.",
    "Answer: 41 (since 40 + 1 = 41)",
    "Answer: 41, because 40 is too few",
    "Answer: She has 41 apples after 40 days.",
    "Answer: First, 20 + 20 = 40.\nOne more makes 41.",
    "Answer: There are 41.\nExplanation: one more than 40.",
    "Answer: 40\nAnswer: 41",
    '{"steps": 40, "answer": 41}',
    '```json\n{"answer": "41", "steps": 40}\n```',
    "#### 41",
    "40 and one.\n#### 41\nI hope that helps!",
    "#### 40 ways to start\nSo there are 41",
    "\\boxed{40}\nAnswer: 41",
    "Answer: 40\nOn reflection, \\boxed{41}",
    "\\boxed{40}\n#### 41",
    "The answer is 41.\n\nQuestion:",
    "The answer is 41<|im_end|>",
    "The answer to the question is 41, not 40.",
    "The answer is not 40. It is 41.",
    "The answer is forty-one.",
    "答案是41。",
    "所以一共有41个苹果。",
    # thinking
    r"<think>Perhaps \boxed{40}.</think>It is 41.",
    "Perhaps \\boxed{40}. No.\n</think>\n\nIt is 41.",
    r"[THINK]\boxed{40}[/THINK]41",
    r"<|channel|>analysis<|message|>\boxed{40}<|end|><|start|>assistant<|channel|>final<|message|>41",
    # abandoned answers
    r"A first try gives \boxed{40}, but that misses the last one, so \boxed{41}.",
    r"A first try gives \boxed{40}, but that misses the last one. There are 41.",
    r"\boxed{40}. Wait, that's wrong. It is 41.",
    r"\boxed{40}. Hmm, I forgot one. So the count is 41.",
    r"\boxed{40}. Actually, the answer is 41.",
    r"The answer is 40. No, wait. 41.",
    r"It is \boxed{41}, not \boxed{40}.",
    # remarks after the answer
    r"\boxed{41}. This took 40 steps.",
    r"\boxed{41}. Wait, let me check: 41 - 1 = 40. Yes, the answer is correct.",
    r"\boxed{41}. The answer is consistent with the bound of 40.",
    r"\boxed{41}. If the answer is 40, one is left over.",
    r"\boxed{41}, in \boxed{} as asked.",
    r"\boxed{41} \boxed{41}",
    "20 + 21 = 41. Check: 41 - 1 = 40.",
    "\\boxed{41}\n\n**Note:** with one less, the answer would be 40.",
    r"\boxed{41}. But let me verify: 41 - 1 = 40. So the 40 others match.",
    # closing statements
    "La respuesta es 41.",
    "答えは41です。",
    "20 + 21 = 41",
    "20 + 21 = 41!",
    "41 = 40 + 1",
    "She makes $41 every day. I hope this helps! Do you need more?",
    "So he needs **41** boxes for the 40 rooms.",
    "The total is 41 for all 40 of them.",
    "The total is 41 (one more than 40).",
    "It is 41 because 20 + 20 = 40.",
    "Since 20 + 20 = 40, the total is 41.",
    "After day 40, 41 apples are left.",
    "41 is the number after 40.",
    "Thus \\( x = 41 \\).",
    "Her pay is $40/week + $1/week = $41/week.",
    "He sold 40 + 1 = 41 DVDs.",
    "The bill was $40 and the tip $1, for a total of 40 + 1 = $41.00",
    "That is 81.8 / 2 = 40.9, which rounds up to 41.",
    "41. That is the sum of them.",
    "The rope is 41m long.",
    "She has 40 + 1 = <<40+1=41>>41 eggs.\nA: 41",
]
ANSWERS_NOTHING = [
    "",
    r"<think>\boxed{41}",
    r"<think>\boxed{41}</think>",
    r"<think>40</think>\boxed{41}<think>Or is it",
    r"\boxed{41",
    r"\boxed{40} or \boxed{41}",
    r"\boxed{40}, \boxed{41}",
    "$\\boxed{39}$\n$\\boxed{40}$\n$\\boxed{41}$",
    r"\boxed{41} or 40",
    r"\boxed{40, 41}",
    r"\boxed{40 41}",
    r"\boxed{20 21}",
    r"\boxed{\text{not } 41}",
    "<answer>40 or 41</answer>",
    "<answer>40\n41</answer>",
    "Answer: 41 or 40",
    "Answer: 41 apples or 40 apples",
    "The answer is 39, 40, 41.",
    "The answer is either 40 or 41.",
    "The answer is 41, or maybe 40.",
    "The answer is 41. Or 40.",
    "It is between 40 and 41.",
    "It might be 40. It might be 41.",
    "39 40 41",
    "39\n40\n41",
    "It could be 40, or it could be 41.",
    r"Maybe \boxed{40}, or it could be \boxed{41}.",
    "<answer>40</answer> or <answer>41</answer>",
    "Is it 41?",
    "40 + 1 = 41.\nAnswer: none",
    "Is the answer 40? 41?",
    "It is not 41.",
    "41 is wrong.",
    "It is more than 41.",
    "It is 41 squared.",
    "40 + 1",
    r"\boxed{41}. No, that is wrong.",
    r"The answer is 41. Oops, I made a mistake.",
    "It is 41. That is wrong.",
    r"\boxed{41} is wrong.",
]


def scores(response, answers, prompt=None):
    return [math(response, Task(prompt=prompt, answer=answer)) for answer in answers]


@pytest.mark.parametrize("response", ANSWERS_41)
def test_only_the_final_answer_is_paid(response):
    assert scores(response, ["41", "40"]) == [1, 0]


@pytest.mark.parametrize("response", ANSWERS_NOTHING)
def test_a_response_that_commits_to_no_answer_is_not_paid(response):
    assert scores(response, ["41", "40"]) == [0, 0]


def test_thinking_that_the_prompt_opened_must_be_closed():
    prompt = "User: How many? Assistant: <think>\n"
    assert scores(r"So \boxed{41}", ["41"], prompt) == [0]
    assert scores(r"Hmm.</think> \boxed{41}", ["41"], prompt) == [1]


@pytest.mark.parametrize(
    ("prompt", "answer", "repeats", "answers"),
    [
        ("What is 3 + 18?", "21", "3 + 18 =", "3 + 18 = 21"),
        ("What is 3 + 18?", "21", "3 + 18 = ...", "The sum of 3 and 18 is 21."),
        ("What is 3 + 18?", "21", "3 + 18 = _ = seven.", "3 + 18 is twenty-one."),
        ("What is 3 + 18?", "21", "3 + 18 is hard.", "You get 21 when you add 3 and 18."),
        ("What is 3 + 18?", "21", r"\boxed{3 + 18}", r"\boxed{3 + 18 = 21}"),
        ("What is 3 + 18?", "21", "3 + 18 = 18 + 3", "21 = 3 + 18"),
        ("Add 3 and 18.", "21", "Answer: (18+3)", "Adding 3 to 18 results in 21"),
        ("What is 7 times 1?", "7", "What is 7 times 1?", "7 times 1 is 7."),
        ("What is 1 times 7?", "7", "You ask about 1 times 7.", "7"),
        ("Tom has 5 pens. He loses none. How many?", "5", "Tom has 5 pens.", "He still has 5."),
        ("Compute $2^{10}$.", "1024", r"\boxed{2^{10}}", r"\boxed{1024}"),
        (r"Simplify $\frac{6}{8}$.", "3/4", r"\boxed{6/8}", r"\boxed{\frac34}"),
        (r"Simplify $\sqrt{8}$.", r"2\sqrt2", r"\boxed{\sqrt{8}}", r"\boxed{2\sqrt{2}}"),
        ("Expand $(x+1)^2$.", "x^2+2x+1", r"\boxed{(x+1)^2}", r"\boxed{1+2x+x^2}"),
        ("Write 3/4 as a decimal.", "0.75", r"\boxed{\frac{3}{4}}", ".75"),
        ("I eat 1/2 of 1 pie in 3 days. What is left?", "0.5", "I eat 1/2 of 1 pie in 3 days.", r"\boxed{1/2}"),
        ([{"role": "user", "content": [{"type": "text", "text": "3 + 18?"}]}], "21", r"\boxed{3+18}", "21"),
    ],
)
def test_repeating_the_question_is_no_answer(prompt, answer, repeats, answers):
    task = Task(prompt=prompt, answer=answer)
    assert (math(repeats, task), math(answers, task)) == (0, 1)


@pytest.mark.parametrize(
    "response",
    [
        "B",
        "(b)",
        "B) 42",
        "Answer: B",
        "**Answer: B. A triangle**",
        r"\boxed{\textbf{(B)}\ 42}",
        r"\boxed{\text{B}}",
        "The correct option is (B) 42.",
        "A cube has 6 faces, so the answer is B.",
        "Option B is correct.",
        "I would choose B because A is too small.",
        "\\boxed{B}\n\nOption A is incorrect.",
        "故选\uff1aB",
    ],
)
def test_a_choice_is_read_with_or_without_its_text(response):
    assert scores(response, ["B", "A"]) == [1, 0]


@pytest.mark.parametrize(
    "response", ["A or B", r"\boxed{A, B}", "Answer: (A) 1 (B) 2", "A) 1\nB) 2", "A cube has faces."]
)
def test_several_choices_are_guesses(response):
    assert scores(response, ["B", "A"]) == [0, 0]


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("Yes, 7 is prime.", "yes", "no"),
        ("Answer: No, since 4 is even.", "no", "yes"),
        ("So the function is **even**.", r"\text{even}", "odd"),
        ("The answer is an ellipse. I hope that helps!", "ellipse", "circle"),
        ("The answer is right.", "right", "left"),
        (r"So the length is $5\sqrt{7}$ cm.", r"5\sqrt7", "5"),
        (r"The roots are $x = 2$ and $x = 3$.", "2, 3", "3"),
        (r"The first root is \boxed{2}, and the other is \boxed{3}.", "3,2", "2"),
        (r"Hence the domain is $[1, \infty)$.", r"[1,\infty)", r"(1,\infty)"),
        ("The derivative is 2x + 1.", "1+2x", "1"),
        ("It costs 2.5 million dollars.", "2500000", "2.5"),
        ("It falls to negative 3 degrees.", "-3", "3"),
    ],
)
def test_answers_that_are_not_plain_numbers_are_read_whole(response, right, wrong):
    assert scores(response, [right, wrong]) == [1, 0]


PIECES = r"""
\boxed{ } { ( ) [ ] \{ \} $ <answer> </answer> Answer: #### 0 1 2.5 1e999 x e i B = < \le \approx \in \ne
, ; : . ! ? % ° ^ _ + - / | & \frac \sqrt \pm \cup \infty \pi \log \sin \text{ \\
\begin{pmatrix} \end{pmatrix} or and is not cm million half ½ ² ς \overline{3}
"""


def test_no_response_makes_the_reward_raise():
    rng = random.Random(0)
    answers = ["1", "0.5", "x+1", "y=2x", "x<1", "(1,2)", "1,2", "B", "yes", "10%", "3:4", r"\infty", "x=1,y=2"]
    for _ in range(1500):
        text = "".join(rng.choice(PIECES.split()) + rng.choice(["", " "]) for _ in range(rng.randint(1, 7)))
        response = rng.choice(["%s", r"\boxed{%s}", "Answer: %s", "It is %s."]) % text
        assert math(response, Task(prompt=text, answer=rng.choice(answers))) in (0, 1)
