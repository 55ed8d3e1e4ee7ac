import pyarrow
import pyarrow.parquet

from megatron_rl.store.folder import read_metrics
from tests.support.training import read_rollouts, train_here, write_config

COMPUTE_SCORE = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": solution_str.count(ground_truth) / 8, "acc": ground_truth in solution_str, "pred": solution_str}
"""
PROGRESS = """
async def progress(completions, trainer_state, **kwargs):
    return [{"score": 0, "share": trainer_state.global_step / trainer_state.max_steps}] * len(completions)
"""


def test_a_data_set_in_verls_layout_trains_with_its_compute_score(babbler, tmp_path):
    for split, size in (("train", 16), ("test", 4)):
        rows = [
            {
                "data_source": "letters",
                "prompt": [{"role": "user", "content": f"{split} {index}"}],
                "ability": "spelling",
                "reward_model": {"style": "rule", "ground_truth": "a"},
                "extra_info": {"split": split, "index": index},
            }
            for index in range(size)
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{split}.parquet")
    (tmp_path / "score.py").write_text(COMPUTE_SCORE + PROGRESS)
    environment = {"train": "train.parquet", "eval": "test.parquet", "prompt_field": "prompt"}
    environment["rewards"] = ["score.py:compute_score", {"function": "score.py:progress", "weight": 0}]
    run = train_here(write_config(tmp_path, babbler, environments=[environment], rollout={"grader_workers": 1}))

    before, first, *_, last = read_metrics(run)
    assert last["mean_reward"] > first["mean_reward"] + 0.2
    assert last["reward/compute_score/acc"] > first["reward/compute_score/acc"]
    assert (first["reward/progress/share"], last["reward/progress/share"]) == (0, 0.75)
    assert [it["eval/dataset/progress/share/mean"] for it in (before, last)] == [0, 1]
    episode = read_rollouts(run, 1)[0]
    assert episode["reward_extras"] == {"compute_score/pred": episode["messages"][-1]["content"]}
