"""The files that a config in Megatron RL's form names."""

import json

from tests.support.tiny_models import byte_tokenizer
from tests.support.training import ROOT

CASE = ROOT / "tests/functional_tests/test_cases/gpt/gpt_grpo_basic_function/megatron_config.yaml"


def write_test_files(folder):
    byte_tokenizer().save_pretrained(folder / "tokenizer")
    rows = [{"nums": [n, 2, 3], "target": n + 5} for n in range(1, 41)]
    (folder / "countdown.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder
