"""Collects Megatron RL's flags from a model_config.yaml, a command line and a checkpoint."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_rl.config.upstream.flags import FLAGS
from megatron_rl.config.yaml_text import Location, parse_yaml

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?}|\$(\w+)")
_ACCEPTED_TYPES: dict[type, list[type]] = {bool: [bool], int: [int], float: [int, float], str: [int, float, str]}
_HARNESS_KEYS = ("TEST_TYPE", "METRICS", "LAUNCHER", "TEST_EVALUATION")


@dataclass
class Flags:
    """By name without dashes. Reading one that was not given yields Megatron's default."""

    base: Path
    given: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    unset_variables: set[str] = field(default_factory=set)
    harness_keys: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, FLAGS[name].default)

    def refusal(self, name: str, reason: str) -> ValueError:
        return ValueError(f"{self.sources[name]}: {reason}" if name in self.sources else f"--{name}: {reason}")

    def path(self, text: str) -> str:
        """Megatron's paths start at the working directory, and ours at the config's folder. Either will do."""
        found = (str(root / text) for root in (Path.cwd(), self.base) if os.path.exists(root / text))
        return next(found, str(self.base / text) if "${" in text else text)  # otherwise it may be a hub name

    def expand(self, value: Any) -> Any:
        """A variable that is not set stays as it is written, since an override may yet replace the value."""

        def substitute(match: re.Match[str]) -> str:
            name = match[1] or match[3]
            if (found := self.variables.get(name) or os.environ.get(name) or match[2]) is None:
                self.unset_variables.add(name)
            return f"${{{name}}}" if found is None else found

        return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value

    def set(self, flag: str, value: Any, place: str) -> None:
        name, source = flag.removeprefix("--"), f"{place}: {flag}"
        if name not in FLAGS and (plain := FLAGS.get(name.removeprefix("no-"))) and plain.kind is bool:
            name, value = name.removeprefix("no-"), str(value).lower() == "false"
        if name not in FLAGS:
            close = "".join(f"; did you mean --{it}?" for it in difflib.get_close_matches(name, [*FLAGS, "check"], 1))
            raise ValueError(f"{source}: this flag is unknown here, and might change the result{close}")
        self.given.pop(name, None)
        self.sources[name], rule = source, FLAGS[name]
        if isinstance(value := self.expand(value), str) and rule.kind is not str:
            if "${" in value:
                raise self.refusal(name, f"{value} is not set")
            value = parse_yaml(value, source)[0]
        if value is False and rule.only == (True,):
            raise self.refusal(name, "cannot be turned off here")
        if value is None or value is False or value == "":
            return
        if rule.refused:
            raise self.refusal(name, rule.refused)
        if type(value) not in _ACCEPTED_TYPES[rule.kind]:
            expected = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[rule.kind]
            raise self.refusal(name, f"expected {expected}, not {value!r}")
        if rule.only and value not in rule.only:
            raise self.refusal(name, f"{value} is not implemented; only {', '.join(map(str, rule.only))} is")
        self.given[name] = rule.kind(value)


def is_upstream_form(settings: dict[str, Any]) -> bool:
    return "MODEL_ARGS" in settings


def read_flags(
    path: Path | None, document: dict[str, Any], lines: dict[Location, int], later: Sequence[tuple[str, Any]]
) -> Flags:
    """`later` are the command line's, which replace the file's. Raises ValueError with every flag that is refused."""
    flags = Flags(path.resolve().parent if path else Path.cwd())
    for key, value in document.items():
        place = f"{path}, line {lines.get((key,))}: {key}"
        if key in _HARNESS_KEYS or (key, value) == ("MODE", "rl"):
            flags.harness_keys.append(key)
        elif key not in ("ENV_VARS", "MODEL_ARGS"):
            raise ValueError(f"{place}: only ENV_VARS, MODEL_ARGS and MODE: rl are run; give our keys as overrides")
        elif not isinstance(value or {}, dict):
            raise ValueError(f"{place}: expected keys and values")
    for name, value in (document.get("ENV_VARS") or {}).items():
        flags.variables[str(name)] = "" if value is None else str(flags.expand(value))

    arguments = (document.get("MODEL_ARGS") or {}).items()
    placed = {str(flag): (value, f"{path}, line {lines.get(('MODEL_ARGS', flag))}") for flag, value in arguments}
    problems = []
    for flag, (value, place) in (placed | {flag: (value, "command line") for flag, value in later}).items():
        try:
            flags.set(flag, value, place)
        except ValueError as problem:
            problems.append(str(problem))
    if problems:
        raise ValueError("\n".join(problems))
    return flags


def split_command_line(words: Sequence[str], own: Sequence[str]) -> tuple[list[str], list[tuple[str, Any]]]:
    """Our own arguments, and Megatron's flags with their values."""
    ours: list[str] = []
    flags: list[tuple[str, Any]] = []
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
        flag, equals, text = word.removeprefix("MODEL_ARGS.").partition("=")
        rule = FLAGS.get(flag.removeprefix("--"))
        if not flag.startswith("--") or flag in own:
            ours.append(word)
        elif equals:
            flags.append((flag, None if text == "null" else text))
        elif rule and rule.kind is not bool:
            if not waiting or waiting[0].startswith("--"):
                raise ValueError(f"command line: {flag} needs a value")
            flags.append((flag, None if (text := waiting.pop(0)) == "null" else text))
        else:
            spelt_out = bool(waiting) and waiting[0].lower() in ("true", "false")
            flags.append((flag, waiting.pop(0) if spelt_out else True))
    return ours, flags


def stored_model_flags(checkpoint: Path) -> Iterator[tuple[str, Any]]:
    """The architecture that Megatron-LM saved beside the weights, if it did."""
    from megatron_rl.backend.torch_dist import stored_arguments

    stored = stored_arguments(checkpoint)
    renamed = {"norm-epsilon": "layernorm_epsilon", "vocab-size": "padded_vocab_size"}
    for name, rule in FLAGS.items():
        key = next((it for it in (renamed.get(name), name.replace("-", "_")) if it and it in stored), None)
        shapes_model = rule.shapes_model or (rule.sets or rule.feeds).startswith("architecture")
        if key and shapes_model and name not in ("use-checkpoint-args", "max-position-embeddings"):
            yield f"--{name}", stored[key]
    if "add_bias_linear" in stored:
        yield "--disable-bias-linear", not stored["add_bias_linear"]
