import torch

from tests.support.training import exported_weights, read_rollouts


def test_a_run_that_changes_its_transcripts_on_resume_replays_to_the_same_weights(replay, tmp_path):
    replay("steps=1", "transcripts=compact")
    run = replay("transcripts=lists")
    assert [read_rollouts(run, step)[0].get("format") for step in (1, 2)] == [2, None]
    again = replay(f"replay={run}", f"output_dir={tmp_path / 'again'}")
    torch.testing.assert_close(exported_weights(again), exported_weights(run), atol=0, rtol=0)
