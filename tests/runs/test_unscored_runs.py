"""A run in which nothing was scored fails, however short it is."""

import json

import pytest

from rl_base.runtime.errors import RunFailed
from tests.support.training import train_here, write_config


def unscore(source, env, from_group=0):
    for path in (source / "rollouts").iterdir():
        episodes = [json.loads(line) for line in path.read_text().splitlines()]
        for episode in episodes[3 * from_group :]:
            episode |= {"env": env, "reward": None, "error": "the judge is away"}
        path.write_text("".join(json.dumps(episode) + "\n" for episode in episodes))


def test_a_short_run_whose_rewards_all_time_out_fails_with_the_cause(babbler, tmp_path):
    config = write_config(tmp_path, babbler, steps=1, rollout={"prompts_per_step": 1, "grader_seconds": 0.05})
    (tmp_path / "hold").write_text("Task 0")
    with pytest.raises(RunFailed, match=r"no sample of letters could be scored, because .*0\.05 s"):
        train_here(config)
    assert not (tmp_path / "run" / "hf").exists()


def test_the_same_command_again_fails_again(replay, tmp_path):
    unscore(tmp_path / "one_rank", "letters")
    for _ in range(2):
        with pytest.raises(RunFailed, match="no sample of letters could be scored, because the judge is away"):
            replay()
    assert (replay("rollout.max_unscored_share=1") / "hf").exists()


def test_one_unscored_environment_fails_the_run_and_the_others_model_is_kept(replay, tmp_path):
    unscore(tmp_path / "one_rank", "judged", from_group=1)
    with pytest.raises(RunFailed, match=r"^no sample of judged could be scored[^\n]*$"):
        replay("environments=[{type: arithmetic, name: letters}, {type: arithmetic, name: judged}]")
    assert (tmp_path / "run" / "hf").exists()
