"""One sample's state inside the engine."""

from dataclasses import dataclass, field

from inference_server.generation import Generation
from inference_server.transport.protocol import Submit


@dataclass(eq=False)
class Sequence:
    request: Submit
    seed: int
    token_ids: list[int]  # the prompt, then what was sampled
    unsent: Generation = field(default_factory=Generation)
    text_tail: bytes = b""  # as much of the reply's end as a stop string could begin in
    weight_version: int | None = None  # that sampled its last token

    computed: int = 0  # tokens whose keys and values are in `blocks`
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)
    stale: bool = False  # its blocks were computed by earlier weights, so no one else may find them
    admitted_samples: int = 1  # of those that it stands for, how many the scheduler has room for

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt)

    @property
    def samples(self) -> int:
        """That it stands for: all of its request's, until the prompt is computed."""
        return 1 if self.generated else self.request.n

    @property
    def needs_prompt_log_probs(self) -> bool:
        wanted = self.request.params.prompt_log_probs and self.generated == 0
        return wanted and len(self.unsent.prompt_log_probs) < len(self.token_ids) - 1
