import pytest

from megatron_rl.store.transcripts import format_groups
from rollout import Group, Trajectory, Turn
from tests.support.tiny_models import byte_tokenizer


@pytest.fixture
def write_run(tmp_path):
    """A run's folder as training leaves it, of any length and with any reply."""
    tokenizer = byte_tokenizer()

    def turn(text):
        ids = tokenizer.encode(text)
        return Turn([1], ids, [-0.5 * (index % 5) for index in range(len(ids))], "stop")

    def write(name, steps, reply="It is 4 猫.", form="lists"):
        run = tmp_path / name
        tokenizer.save_pretrained(run / "hf")
        (run / "config.yaml").write_text("model: ./gone\n")
        (run / "rollouts").mkdir()
        call = {"function": {"name": "add", "arguments": '{"a": 2}'}}
        messages = [
            {"role": "user", "content": "2 + 2?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "4"},
            {"role": "assistant", "content": reply},
        ]
        episodes = [Trajectory([turn("<tool_call>add"), turn(reply)], messages, reward) for reward in (1.0, 0.0, None)]
        groups = [
            Group(index, env, "train-0", episodes, {"answer": "four"}) for index, env in enumerate(("sums", "maps"))
        ]
        text = format_groups(groups, [[1.0, -1.0, 0.0]] * 2, form)
        with (run / "metrics.jsonl").open("w") as metrics:
            for step in range(1, steps + 1):
                (run / "rollouts" / f"step_{step:06d}.jsonl").write_text(text)
                times = '"time/rollout": 1, "time/update": 3, "time/step": 4, "tokens/generated": 80'
                metrics.write(f'{{"step": {step}, "mean_reward": {step / steps}, "grad-norm": null, {times}}}\n')
        return run

    return write
