import argparse
import json

import pytest

from inference_server.transport.protocol import Failure
from megatron_rl.commands import bench
from tests.support.tiny_models import SMOLLM2


def run(url, tokenizer, *flags):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    sizes = ["--requests", "6", "--prompt-tokens", "20", "--max-tokens", "5"]
    return bench.run(parser.parse_args([url, "--tokenizer", str(tokenizer), *sizes, *flags]))


@pytest.mark.parametrize("flags", [["--concurrency", "2"], ["--rate", "50", "--endpoint", "completions"]])
def test_counts_and_percentiles(server, model_folder, capsys, flags):
    assert run(server.url.removesuffix("/v1"), model_folder, "--json", *flags) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["completion_tokens"] == 30
    assert result["prompt_tokens"] == result["tokenizer_prompt_tokens"] >= 120
    assert 0 < result["first_token_ms"]["p50"] <= result["first_token_ms"]["p99"] <= result["request_ms"]["p99"]


def test_counts_that_the_tokenizer_does_not_confirm_fail(server, capsys):
    assert run(server.url, SMOLLM2) == 1
    output = capsys.readouterr()
    assert "time to first token" in output.out and "count of prompt tokens" in output.err


def test_failed_requests_fail_the_run(scripted, model_folder, capsys):
    engine = scripted.engine

    def fail_the_third(request):
        return engine.send(Failure(request.request_id, "internal", "boom")) if len(engine.requests) == 2 else [0]

    engine.reply = fail_the_third
    assert run(scripted.url, model_folder, "--concurrency", "1") == 1
    assert "1 requests failed, the first with: status 500" in capsys.readouterr().err
