"""Small sums, such as "What is 47 + 11?"."""

import random

from rollout.builtin.generated import LazyRows, drawn_rows
from rollout.config import EnvironmentConfig
from rollout.environment import Split
from rollout.trajectory import Row


def rows(config: EnvironmentConfig, split: Split) -> LazyRows:
    def draw(generator: random.Random) -> Row:
        operator = generator.choice(config.operators)
        largest = config.max_factor if operator == "x" else config.max_number
        left, right = generator.randint(2, largest), generator.randint(2, largest)
        if operator == "-":
            left, right = max(left, right), min(left, right)
        answer = {"+": left + right, "-": left - right, "x": left * right}[operator]
        return {"question": f"What is {left} {operator} {right}?", "answer": str(answer)}

    # 3 + 4 and 4 + 3 are one task.
    return drawn_rows(draw, lambda row: sorted(row["question"].removesuffix("?").split()), split)
