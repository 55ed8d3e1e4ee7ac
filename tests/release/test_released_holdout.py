import json

from tests.support.released_runs import unpack_released_runs
from tests.support.training import read_rollouts, train_here


def test_a_released_run_keeps_its_split_though_its_prompts_repeat(tmp_path):
    run = unpack_released_runs(tmp_path) / "one_rank"
    trained = [[it["task_id"] for it in read_rollouts(run, step)] for step in (3, 4)]
    rows = len((tasks := tmp_path / "tasks.jsonl").read_text().splitlines())
    tasks.write_text("".join(json.dumps({"question": f"Task {number % 4}"}) + "\n" for number in range(rows)))
    train_here(run / "config.yaml")
    assert [[it["task_id"] for it in read_rollouts(run, step)] for step in (3, 4)] == trained
