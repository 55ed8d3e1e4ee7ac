"""Megatron-LM's flags, read from its source, which cannot be imported beside the installed megatron-core."""

import ast


def inference_flags(training):
    """Each flag, with words that Megatron takes as its value. `training` is the folder of megatron.training."""
    flags = {}
    for call in ast.walk(_definition(training / "arguments.py", "_add_inference_args")):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "group.add_argument":
            options = {keyword.arg: keyword.value for keyword in call.keywords}
            words = [] if "action" in options else [_value(options.get("default"))]
            flags |= {name.value: words for name in call.args}
    return flags


def rl_flags(training):
    """Megatron makes one of each field of RLConfig that its constructor takes."""
    flags = {}
    for field in _definition(training / "config" / "rl_config.py", "RLConfig").body:
        if isinstance(field, ast.AnnAssign) and "init=False" not in ast.unparse(field):
            words = [] if ast.unparse(field.annotation) == "bool" else [_value(field.value)]
            flags["--" + field.target.id.replace("_", "-")] = words
    return flags


def _definition(path, name):
    return next(node for node in ast.parse(path.read_text()).body if getattr(node, "name", None) == name)


def _value(default):
    """Where there is no plain default, 1 passes as a number and as text."""
    return str(default.value) if isinstance(default, ast.Constant) and default.value is not None else "1"
