"""Countdown: reach a target with + - * / from numbers that are each used once."""

import random
from fractions import Fraction

from rollout.builtin.expression import evaluate, numbers_in
from rollout.builtin.generated import LazyRows, MaxNumber, Operands, drawn_rows
from rollout.environment import Split
from rollout.environment_config import GeneratedConfig, Reward
from rollout.trajectory import Row

_MAX_TARGET = 1000


class CountdownConfig(GeneratedConfig):
    type: str = "countdown"
    reward: Reward = "countdown"
    max_number: MaxNumber = 50
    operands: Operands = 3

    def rows(self, split: Split) -> LazyRows:
        return drawn_rows(self._draw, lambda row: (sorted(row["numbers"]), row["target"]), split)

    def _draw(self, generator: random.Random) -> Row:
        while True:  # the target is the value of a random expression, so there is always a solution
            numbers = [generator.randint(1, self.max_number) for _ in range(self.operands)]
            parts = [str(number) for number in numbers]
            while len(parts) > 1:
                generator.shuffle(parts)
                parts.append(f"({parts.pop()} {generator.choice('+-*/')} {parts.pop()})")
            try:
                target = evaluate(parts[0])
            except ValueError:
                continue
            if target.denominator == 1 and 0 < target <= max(_MAX_TARGET, self.max_number):
                break
        question = (
            f"Use each of the numbers {', '.join(map(str, numbers))} exactly once, with + - * / and brackets, to make "
            f"{target}. End with the expression between <answer> and </answer>."
        )
        return {"question": question, "numbers": numbers, "target": int(target), "solution": parts[0][1:-1]}


def reward(completion: str, row: Row) -> float:
    """1 if the last <answer> uses exactly the given numbers and equals the target. It may end in "= target"."""
    _, opened, rest = completion.rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    expression, equals, claimed = answer.partition("=")
    target = Fraction(str(row["target"]))
    try:
        right = evaluate(expression) == target and (not equals or evaluate(claimed) == target)
    except ValueError:
        return 0.0
    # As text, so that a list and a CSV cell such as "[3, 5, 7]" both work.
    return float(
        bool(opened and closed) and right and sorted(numbers_in(expression)) == sorted(numbers_in(str(row["numbers"])))
    )
