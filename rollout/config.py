"""The `rollout`, `eval` and `environments` sections of a config."""

import codecs
import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from rl_base.runtime.errors import InputError
from rl_base.runtime.plugins import ObjectReference, excuse_missing, resolve_path, resolve_reference
from rollout.data.source import HubSource

MAX_TOP_K = 1024
BUILT_IN_REWARDS = ("last_number", "exact_match", "math", "countdown")

_COMMON = {"type", "name", "weight", "shuffle", "stop", "chat_template_kwargs"}
_FILES = {"train", "eval", "holdout", "columns", "encoding"}
_FAILURES = {"timeout_reward", "error_reward"}
_GRADED = _FAILURES | {"reward", "rewards", "system_prompt", "chat", "prompt_template"}
_LIMITS = _FAILURES | {"max_turns", "max_episode_tokens", "episode_seconds", "limit_reward"}
_DATASET = _FILES | _GRADED | {"prompt_field", "answer_field", "tools_field"}
_CLASS_KEYS = _FILES | _LIMITS | {"system_prompt", "options"}
_KEYS_BY_TYPE = {
    "dataset": _DATASET,
    "gsm8k": _DATASET,
    "math": _DATASET,
    "arithmetic": _GRADED | {"max_number", "max_factor", "operators"},
    "countdown": _GRADED | {"max_number", "operands"},
    "calculator": _LIMITS | {"system_prompt", "max_number", "operands"},
    "agent": _FILES | _LIMITS | {"agent"},
}
_DEFAULTS_BY_TYPE: dict[str, dict[str, Any]] = {
    "dataset": {"reward": "last_number"},
    "gsm8k": {"reward": "last_number", "prompt_template": "{question}\nThink step by step and end with the number."},
    "math": {
        "reward": "math",
        "prompt_field": "problem",
        "prompt_template": "{problem}\nThink step by step and put the final answer in \\boxed{}.",
    },
    "arithmetic": {"reward": "last_number"},
    "countdown": {"reward": "countdown"},
    "calculator": {"max_number": 999},
}


def _built_in_or_reference(value: str, built_in: Collection[str], info: ValidationInfo) -> str:
    if value in built_in:
        return value
    if ":" in value:
        return resolve_reference(value, info)
    hint = "".join(f" (did you mean {name!r}?)" for name in difflib.get_close_matches(value.lower(), built_in, n=1))
    raise InputError(f"{value!r} is unknown{hint}: use file.py:name, module:name or one of {', '.join(built_in)}")


def _reward_reference(value: str, info: ValidationInfo) -> str:
    return _built_in_or_reference(value, BUILT_IN_REWARDS, info)


def _data_source(value: str, info: ValidationInfo) -> str:
    if hub := HubSource.parse(value):
        folder = resolve_path(hub.name, info)
        return str(hub._replace(name=str(folder)) if folder.is_dir() else hub)
    path = resolve_path(value, info)
    if not value.strip() or not (path.exists() or excuse_missing(path, info)):
        hint = f"; for a Hugging Face data set write hf:{value}" if value.count("/") == 1 and not path.suffix else ""
        raise InputError(f"there is no file or folder {path}{hint}")
    return str(path)


RewardReference = Annotated[str, AfterValidator(_reward_reference)]
DataSource = Annotated[str, AfterValidator(_data_source)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class RolloutConfig(_Section):
    prompts_per_step: int = Field(8, ge=1, description="Groups in one step.")
    group_size: int = Field(8, ge=1, description="Episodes of one task, which share a baseline.")
    max_tokens: int = Field(256, ge=1, description="Most tokens in one reply.")
    temperature: float = Field(1.0, gt=0, description="Sampling temperature in training.")
    top_k: int = Field(0, ge=0, le=MAX_TOP_K, description="Sample from the k likeliest tokens; 0 means all.")
    top_p: float = Field(1.0, gt=0, le=1, description="Nucleus sampling; a value below 1 needs `top_k`.")
    lag: int = Field(0, ge=0, description="Steps that generation may run ahead of training.")
    partial: bool = Field(False, description="Let unfinished replies go on under new weights.")
    partial_kv: Literal["keep", "recompute"] = Field("keep", description="What becomes of their keys and values.")
    grader_seconds: float = Field(30.0, gt=0, description="Time limit of one call of a reward function.")
    grader_workers: int = Field(4, ge=1, description="Most processes that run plain reward functions.")
    max_episodes: int | None = Field(
        None, ge=1, description="Most agent and environment episodes in flight. By default what open files allow."
    )
    max_unscored_share: float = Field(
        0.5, ge=0, le=1, description="The run stops when a larger share of an environment's samples is unscored."
    )

    @field_validator("top_p")
    @classmethod
    def _needs_top_k(cls, top_p: float, info: ValidationInfo) -> float:
        if top_p < 1 and info.data.get("top_k") == 0:
            raise InputError(f"top_p below 1 needs top_k from 1 to {MAX_TOP_K}, which bounds the ids kept per token")
        return top_p


class EvalConfig(_Section):
    every: int = Field(10, ge=0, description="Steps between evaluations; 0 keeps only the first and the last.")
    prompts: int | None = Field(
        None, ge=1, description="Most tasks per environment. By default a whole eval file, or 64 generated tasks."
    )
    samples: int = Field(1, ge=1, description="Episodes per task.")
    temperature: float = Field(0.0, ge=0, description="Sampling temperature; 0 is greedy.")
    max_tokens: int | None = Field(None, ge=1, description="Most tokens in one reply. By default as in `rollout`.")
    concurrency: int = Field(256, ge=1, description="Most episodes in flight.")


class RewardConfig(_Section):
    function: RewardReference = Field(description="A built-in's name, file.py:function or module:function.")
    weight: float = Field(1.0, description="Its factor in the sum; 0 only logs it.")
    name: str | None = Field(None, description="Its name in the metrics. By default the function's.")
    conversational: bool | None = Field(
        None, description="Give a `completions` function messages, not text. By default when the prompt is messages."
    )
    form: Literal["row", "trl", "verl"] | None = Field(
        None, description="How it is called. By default as the names of its parameters suggest."
    )
    reasoning: bool | None = Field(
        None, description="Leave the reasoning in its text. By default only in TRL's and verl's forms."
    )
    keep_stop: bool | None = Field(
        None, description="Leave the stop string in its text. By default only in verl's form and for `countdown`."
    )
    options: dict[str, Any] = Field({}, description="Further keywords for each call.")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        return {"function": data} if isinstance(data, str) else data

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A resume compares `rewards` whole, and a checkpoint may be older than these keys."""
        unused = [key for key in ("form", "reasoning", "keep_stop", "options") if getattr(self, key) in (None, {})]
        return {key: value for key, value in serialize(self).items() if key not in unused}

    @property
    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]


class EnvironmentConfig(_Section):
    # `type` comes first, because every other key is checked against it.
    type: str = Field(
        "dataset", description="dataset, agent, arithmetic, gsm8k, math, countdown, calculator or file.py:Class."
    )
    name: str = Field("dataset", min_length=1, description="Its name in the metrics. By default the type's.")
    weight: float = Field(1.0, ge=0, description="Its share of the groups; 0 only evaluates it.")
    shuffle: bool = Field(True, description="Visit the tasks in a new random order on each pass.")

    train: DataSource | None = Field(None, description="A file, a folder or hf:NAME[:SUBSET][@SPLIT].")
    eval: DataSource | None = Field(None, description="Held-out tasks, given in the same way.")
    holdout: int | None = Field(None, ge=1, description="Set this many different tasks aside for evaluation.")
    encoding: str | None = Field(None, description="Text encoding of the files, where it is not Unicode.")
    columns: tuple[str, ...] = Field((), description="More columns that must exist, spelled as your code reads them.")
    prompt_field: str = Field("question", description="The column with the prompt: text or chat messages.")
    prompt_template: str | None = Field(None, description="A prompt with {column} in it, in place of `prompt_field`.")
    answer_field: str = Field("answer", description="The column that built-in rewards compare with.")
    tools_field: str | None = Field(
        "tools", description="The column, if there is one, with the tools that a prompt offers; null offers none."
    )

    system_prompt: str | None = Field(None, description="Put first, unless the prompt has a system message.")
    chat: bool = Field(True, description="false sends the prompt as raw text, for base models.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Switches of the chat template.")
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = Field((), description="Strings that end a reply.")

    reward: RewardReference | None = Field(None, description="A built-in's name, file.py:function or module:function.")
    rewards: tuple[RewardConfig, ...] = Field((), description="Several rewards, summed by weight.")
    agent: ObjectReference | None = Field(None, description="`async def run(row, client)`, as file.py:function.")
    options: dict[str, Any] = Field({}, description="Keywords for the constructor of an environment class.")

    max_turns: int = Field(32, ge=1, description="Most calls of the model in one episode.")
    max_episode_tokens: int | None = Field(None, ge=1, description="Most generated tokens in one episode.")
    episode_seconds: float = Field(
        1800.0, gt=0, description="Time limit of one episode, not counting its wait for a slot."
    )
    limit_reward: float | None = Field(
        0.0, description="Added when the turn, token or context limit ends an episode; null leaves it unscored."
    )
    timeout_reward: float | None = Field(
        None, description="The reward where `grader_seconds` or `episode_seconds` runs out; null leaves it unscored."
    )
    error_reward: float | None = Field(
        None, description="The reward where a reward function, agent or environment raises; null leaves it unscored."
    )

    max_number: int = Field(50, ge=5, le=10**9, description="Largest number in a generated task.")
    max_factor: int = Field(12, ge=3, le=10**9, description="Largest factor of a generated product.")
    operators: tuple[Literal["+", "-", "x"], ...] = Field(("+", "-", "x"), min_length=1, description="Kinds of sum.")
    operands: int = Field(3, ge=2, le=8, description="Numbers in a generated task.")

    @property
    def graders(self) -> tuple[RewardConfig, ...]:
        return (RewardConfig.model_construct(function=self.reward),) if self.reward else self.rewards

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults_of_type(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(kind := data.get("type", "dataset"), str):
            return data
        defaults = {"name": kind.rpartition(":")[2].lower(), **_DEFAULTS_BY_TYPE.get(kind, {})}
        if data.get("rewards"):
            defaults.pop("reward", None)
        if "prompt_field" in data:
            defaults.pop("prompt_template", None)
        return defaults | data

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_key_of_other_type(cls, value: Any, info: ValidationInfo) -> Any:
        kind = info.data.get("type")
        if kind and info.field_name not in _keys_of(kind):
            hint = ": did you forget `type: agent`?" if info.field_name == "agent" else ""
            raise InputError(f"does not apply to an environment of type {Path(kind).name}{hint}")
        return value

    @field_validator("type")
    @classmethod
    def _known_type(cls, value: str, info: ValidationInfo) -> str:
        return _built_in_or_reference(value, _KEYS_BY_TYPE, info)

    @field_validator("stop", "columns", "operators", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return () if value is None else [value] if isinstance(value, str) else value

    @field_validator("reward", mode="before")
    @classmethod
    def _one_reward(cls, value: Any) -> Any:
        if isinstance(value, list | dict):
            raise InputError("takes one function; list several under `rewards`")
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            return value and codecs.lookup(value).name
        except LookupError:
            raise InputError(f"{value!r} is not an encoding that Python knows") from None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        keys, labels = _keys_of(self.type), [reward.label for reward in self.rewards]
        if "train" in keys and self.type in _KEYS_BY_TYPE and not self.train and (self.weight or not self.eval):
            raise InputError("needs `train`: a file, a folder or hf:NAME")
        if self.type == "agent" and not self.agent:
            raise InputError("needs `agent`: file.py:function")
        if "reward" in keys and bool(self.reward) == bool(self.rewards):
            raise InputError("needs either `reward` or `rewards`")
        if len(set(labels)) < len(labels):
            raise InputError("two `rewards` have one name: give each a `name`")
        if self.prompt_template and self.prompt_field not in ("question", "problem"):
            raise InputError("takes either `prompt_field` or `prompt_template`")
        if self.eval and self.holdout:
            raise InputError("takes either `eval` or `holdout`")
        if not self.chat and (self.system_prompt or self.chat_template_kwargs):
            raise InputError("`chat: false` has no system prompt or chat template: use `prompt_template`")
        return self

    @model_serializer(mode="wrap")
    def _without_keys_of_other_types(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if key in _keys_of(self.type)}


def _keys_of(kind: str) -> set[str]:
    return _COMMON | _KEYS_BY_TYPE.get(kind, _CLASS_KEYS)
