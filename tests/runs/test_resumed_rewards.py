"""A resume compares every setting of a reward, also one that had its default."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron_rl import Config, InputError
from megatron_rl.store.resuming import check_settings


def resume(before, now):
    first, second = (
        Config(
            model="m",
            precision="fp32",
            environments=[{"type": "arithmetic", "rewards": [{"function": "m:f"} | it]}],
        )
        for it in (before, now)
    )
    check_settings(second, SimpleNamespace(config=first.model_dump(mode="json"), precision="fp32", step=1), Path())


@pytest.mark.parametrize("setting", [{"options": {"k": 1}}, {"form": "trl"}, {"reasoning": True}, {"keep_stop": False}])
def test_a_rewards_setting_cannot_be_added_or_dropped_on_resume(setting):
    resume(setting, setting)
    for before, now in (({}, setting), (setting, {})):
        with pytest.raises(InputError, match=rf"environments\.0\.rewards\.0\.{next(iter(setting))} was"):
            resume(before, now)
