"""Settings of the engine and the server. Each field is a key under `inference:` and a flag of `serve`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "bf16", "fp32"]


class EngineConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    block_size: int = Field(16, ge=16, le=256, multiple_of=16, description="Tokens in one KV block.")
    num_blocks: int | None = Field(None, ge=2, description="KV blocks. By default as many as `memory_share` holds.")
    memory_share: float = Field(0.25, gt=0, lt=1, description="Share of the device's free memory for the KV cache.")
    batch_tokens: int | None = Field(None, ge=1, description="Most tokens in one step: 512 on CPU, 8192 on a GPU.")
    max_context: int | None = Field(None, ge=2, description="Longest prompt plus reply. By default the model's own.")
    tensor: Literal[1] = Field(1, description="Tensor-parallel size of an engine.")


class InferenceConfig(EngineConfig):
    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(0, ge=0, le=65535, description="Port to listen on; 0 picks a free one.")
