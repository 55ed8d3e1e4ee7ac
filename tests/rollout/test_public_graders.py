"""The built-in rewards on the reference solutions of GSM8K and MATH-500, and on the same with a wrong answer."""

import json
import os
import re
from pathlib import Path

import pytest

from rollout.grading import answers

pytestmark = pytest.mark.public_data


def rows(name):
    return [json.loads(line) for line in (Path(os.environ["PUBLIC_DATA"]) / name).read_text().splitlines()]


def test_gsm8k():
    problems = rows("gsm8k_test.jsonl")
    assert len(problems) == 1319
    for problem in problems:
        working, _, final = problem["answer"].rpartition("#### ")
        assert answers.last_number(problem["answer"], problem["answer"]) == 1
        assert answers.last_number(f"{working}So it is {int(final.replace(',', ''))}.", problem["answer"]) == 1
        for wrong in (int(final.replace(",", "")) + 1, -int(final.replace(",", "")) or 7):
            assert answers.last_number(f"{working}#### {wrong}", problem["answer"]) == 0


def with_wrong_answer(solution, answer):
    """The last number of the boxed answer is one more, or the whole answer is replaced if it has none."""
    numbers = list(re.finditer(r"(?<![_\d])(?<!_\{)(?<!\^)\d+", answer))
    wrong = "12345"
    if numbers:
        wrong = answer[: numbers[-1].start()] + str(int(numbers[-1][0]) + 1) + answer[numbers[-1].end() :]
    return f"{solution[: solution.rindex('boxed')]}boxed{{{wrong}}}$."


def test_math500():
    problems = rows("math500_test.jsonl")
    missed = [it["answer"] for it in problems if answers.math(it["solution"], it["answer"]) != 1]
    fooled = [
        it["answer"] for it in problems if answers.math(with_wrong_answer(it["solution"], it["answer"]), it["answer"])
    ]
    assert len(problems) == 500
    assert missed == []
    assert fooled == []
