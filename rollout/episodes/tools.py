"""Plain Python functions as tools. Whatever the model gets wrong comes back to it as a message."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from rollout.threads import in_thread
from rollout.trajectory import Message
from rollout.user_code import Unscorable, describe


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._functions = {function.__name__: function for function in functions}
        # A method is described by its function, which every episode shares.
        self._specs = {
            name: _describe(getattr(function, "__func__", function), inspect.ismethod(function))
            for name, function in self._functions.items()
        }
        self.schemas = [schema for _, schema in self._specs.values()]

    async def answer(self, reply: Message) -> list[Message]:
        """The messages that answer the reply's tool calls, if it has any."""
        return [
            {"role": "tool", "tool_call_id": call["id"], "content": await self._run(call["function"])}
            for call in reply.get("tool_calls") or ()
        ]

    async def _run(self, call: dict[str, str]) -> str:
        if (function := self._functions.get(call["name"])) is None:
            return f"Error: there is no tool {call['name']!r}. The tools are: {', '.join(self._functions)}."
        try:
            arguments = dict(self._specs[call["name"]][0].model_validate_json(call["arguments"] or "{}"))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc'])) or 'arguments'}: {fault['msg']}" for fault in error.errors())
            return f"Error: {'; '.join(faults)}"
        try:
            is_async = inspect.iscoroutinefunction(function)
            result = await (function(**arguments) if is_async else in_thread(functools.partial(function, **arguments)))
        except (ConnectionError, TimeoutError) as error:  # not the model's doing, so it must not shape the reward
            raise Unscorable(describe(error)) from error
        except Exception as error:
            return f"Error: {type(error).__name__}: {error}"
        return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)


@functools.lru_cache(maxsize=256)
def _describe(function: Callable[..., Any], is_method: bool) -> tuple[type[BaseModel], dict[str, Any]]:
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {
        it.name: (hints.get(it.name, Any), ... if it.default is it.empty else it.default)
        for it in list(inspect.signature(function).parameters.values())[is_method:]
        if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    }
    arguments = create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)
    parameters = arguments.model_json_schema()
    for schema in (parameters, *parameters["properties"].values()):
        schema.pop("title", None)  # it repeats the name, in every prompt
    del parameters["additionalProperties"]
    description = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return arguments, {"type": "function", "function": description}
