"""A release of Megatron-core that lacks the target of a workaround is refused at import."""

import inspect
import pkgutil

import pytest

from megatron_rl.trainer.backend.workarounds import TARGETS, import_megatron


@pytest.mark.parametrize("target", TARGETS)
def test_a_missing_target_fails_the_import_and_is_named(target, monkeypatch):
    owner, _, name = f"megatron.core.{target}".replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(owner)
    for holder in inspect.getmro(owner) if inspect.isclass(owner) else [owner]:
        if name in vars(holder):
            monkeypatch.delattr(holder, name)
    with pytest.raises(ImportError, match=f"megatron-core .* has no {target}"):
        import_megatron()


def test_linear_layers_that_call_apex_by_another_name_fail_the_import(monkeypatch):
    read = inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda module: read(module).replace("wgrad_gemm_accum_fp32", "wgrad"))
    with pytest.raises(ImportError, match="wgrad_gemm_accum_fp32"):
        import_megatron()
