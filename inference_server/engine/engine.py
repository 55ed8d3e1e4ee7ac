"""Continuous batching: each step schedules, runs the model, samples, and reports what finished."""

import math
import secrets
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from inference_server.config import EngineConfig
from inference_server.engine.blocks import BlockPool
from inference_server.engine.commands import CacheBudget, Release
from inference_server.engine.runner import LOGIT_ROWS, Runner
from inference_server.engine.sampler import Draws, likeliest, sample
from inference_server.engine.scheduler import Chunk, Scheduler
from inference_server.engine.sequence import Sequence
from inference_server.generation import (
    MAX_KEPT_IDS,
    ContextLengthExceeded,
    FinishReason,
    Generation,
    InferenceError,
    InvalidRequest,
)
from inference_server.model.decoder import Decoder
from inference_server.model.tensor_parallel import TensorParallelGroup
from inference_server.transport.protocol import CompactOutput, EngineStats, Failure, Output, Submit, Welcome, output_for
from rl_base.devices.hardware import choose_device, choose_dtype
from rl_base.devices.names import Device, Precision
from rl_base.kernels import choose_kernels
from rl_base.models.architecture import Architecture
from rl_base.models.weight_files import WeightFiles
from rl_base.runtime.errors import InputError


def load_model(
    folder: Path, device: torch.device, dtype: torch.dtype, tp_group: TensorParallelGroup | None = None
) -> Decoder:
    architecture = Architecture.read(folder)
    model = Decoder(architecture, choose_kernels(device, dtype, "engine"), dtype, device, tp_group)
    files = WeightFiles(folder, architecture)
    for name in architecture.weight_shapes():
        model.write_weight(name, files[name])
    return model


class Engine:
    def __init__(self, model: Decoder, config: EngineConfig, budget: CacheBudget | None = None) -> None:
        if (config.max_context or 0) > model.shape.max_context:
            raise InputError(f"max_context {config.max_context} exceeds the model's {model.shape.max_context}")
        self.model = model
        self.vocabulary = Welcome(token_bytes=[], end_token_ids=[])
        self.weight_version = 0
        self.paused = False  # from a release that says so until the next hand-off
        self.runner = Runner(model, config, budget)
        self.pool = BlockPool(self.runner.blocks)
        self.max_context = min(config.max_context or model.shape.max_context, self.pool.total * config.block_size)
        self._scheduler = Scheduler(self.pool, config.block_size, config.step_tokens(model.device.type))
        self._steps = self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._busy_seconds = 0.0

    @classmethod
    def load(cls, folder: Path, device_name: Device, precision: Precision, config: EngineConfig) -> Self:
        device = choose_device(device_name)
        return cls(load_model(folder, device, choose_dtype(precision, device)), config)

    @property
    def has_work(self) -> bool:
        return not self.paused and bool(self._scheduler.running or self._scheduler.waiting)

    def stats(self) -> EngineStats:
        return EngineStats(
            steps=self._steps,
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            used_blocks=self.pool.total - self.pool.available,
            weight_version=self.weight_version,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._scheduler.preemptions,
            busy_seconds=self._busy_seconds,
        )

    def submit(self, request: Submit) -> None:
        """Raises InvalidRequest for what could not be run."""
        params, vocab_size = request.params, self.model.shape.vocab_size
        if len(request.prompt) + (params.max_tokens != 0) > self.max_context:
            raise ContextLengthExceeded(
                f"the prompt has {len(request.prompt)} tokens, and the context holds {self.max_context} with the reply"
            )
        largest = max(request.prompt + [token for token, _ in params.logit_bias])
        if largest >= vocab_size:
            raise InvalidRequest(f"token id {largest} is outside the model's vocabulary of {vocab_size}")
        if params.return_kept_ids and not 0 < params.top_k <= MAX_KEPT_IDS:
            raise InvalidRequest(f"return_kept_ids needs a top_k from 1 to {MAX_KEPT_IDS}")
        seed = secrets.randbits(64) if params.seed is None else params.seed
        self._scheduler.waiting.append(Sequence(request, seed, list(request.prompt)))

    def abort(self, request_id: int) -> None:
        self._scheduler.abort(request_id)

    def weights_changed(self, version: int, recompute: bool = False) -> None:
        """Unfinished requests go on under the new weights, on their old keys and values unless `recompute`."""
        self.weight_version = version
        self._scheduler.weights_changed(recompute)

    def release(self, command: Release) -> None:
        """With a pause, unfinished requests are computed again afterwards. Without, they keep the cache."""
        if command.pause or not self.has_work:
            self._scheduler.weights_changed(recompute=True)
            self.runner.release(command)
            self.paused = command.pause

    def release_cache(self) -> None:
        """Frees the KV cache until the next request, unless one is using it."""
        self.release(Release())

    def step(self) -> list[Output | CompactOutput | Failure]:
        started = time.perf_counter()
        plan = self._scheduler.schedule()
        hidden = self.runner.run(plan)
        sequences: list[Sequence] = []
        rows: list[int] = []
        end = 0
        for chunk in plan.chunks:
            start, end = end, end + chunk.end - chunk.start
            if chunk.sequence.needs_prompt_log_probs:
                self._score_prompt(chunk, hidden[start:end])
            if chunk.end == len(chunk.sequence.token_ids):
                samples = self._fan_out(chunk.sequence) if chunk.sequence.generated == 0 else [chunk.sequence]
                sequences += samples
                rows += [end - 1] * len(samples)
        for first in range(0, len(rows), LOGIT_ROWS):
            self._sample(hidden, rows[first : first + LOGIT_ROWS], sequences[first : first + LOGIT_ROWS])
        messages = self._report(sequences)
        if not self.has_work and self.pool.available != self.pool.total:
            raise RuntimeError(f"{self.pool.total - self.pool.available} KV blocks are held by no sequence")
        self._steps += 1
        self._busy_seconds += time.perf_counter() - started
        return messages

    def _score_prompt(self, chunk: Chunk, hidden: torch.Tensor) -> None:
        sequence, done = chunk.sequence, len(chunk.sequence.unsent.prompt_log_probs)
        last = min(chunk.end, len(sequence.token_ids) - 1)
        for start in range(done, last, LOGIT_ROWS):
            end = min(start + LOGIT_ROWS, last)
            log_probs = self.model.logits(hidden[start - chunk.start : end - chunk.start]).float().log_softmax(-1)
            targets = torch.tensor(sequence.token_ids[start + 1 : end + 1], device=hidden.device)
            sequence.unsent.prompt_log_probs += log_probs.gather(1, targets[:, None])[:, 0].tolist()
            if count := sequence.request.params.top_log_probs:
                sequence.unsent.prompt_top_log_probs += likeliest(log_probs, count)

    def _fan_out(self, sequence: Sequence) -> list[Sequence]:
        """The prompt is computed: from here a request is its n samples."""
        first = sequence.unsent
        self._prompt_tokens += len(sequence.token_ids)
        self._cached_tokens += first.cached_tokens
        forks = self._scheduler.fork(sequence, sequence.request.n - 1)
        for index, fork in enumerate(forks, start=1):
            fork.unsent = replace(first, index=index)  # validation copies the lists
        return [sequence, *forks]

    def _sample(self, hidden: torch.Tensor, rows: list[int], sequences: list[Sequence]) -> None:
        distinct = {row: place for place, row in enumerate(dict.fromkeys(rows))}
        # Indexing by a list waits for a GPU, which could compute while the draws are prepared.
        logits = self.model.logits(hidden[list(distinct)] if len(distinct) < len(hidden) else hidden)
        if len(distinct) < len(rows):
            logits = logits[[distinct[row] for row in rows]]
        draws = sample(logits, sequences, self.model.kernels)
        for row, sequence in enumerate(sequences):
            if sequence.request.params.max_tokens == 0:
                sequence.unsent.finish_reason = "length"
            else:
                self._append(sequence, draws, row)

    def _append(self, sequence: Sequence, draws: Draws, row: int) -> None:
        unsent, token = sequence.unsent, draws.token_ids[row]
        if sequence.weight_version != self.weight_version:
            sequence.weight_version = self.weight_version
            unsent.weight_versions.append((sequence.generated, self.weight_version))
        sequence.token_ids.append(token)
        unsent.token_ids.append(token)
        unsent.log_probs.append(draws.log_probs[row])
        unsent.raw_log_probs.append(draws.raw_log_probs[row])
        if row in draws.top_log_probs:
            unsent.top_log_probs.append(draws.top_log_probs[row])
        if row in draws.kept_ids:
            unsent.kept_ids.append(draws.kept_ids[row])
        unsent.finish_reason = self._finish_reason(sequence, token)
        self._generated_tokens += 1

    def _finish_reason(self, sequence: Sequence, token: int) -> FinishReason | None:
        params, token_bytes = sequence.request.params, self.vocabulary.token_bytes
        if token in params.stop_token_ids or (token in self.vocabulary.end_token_ids and not params.ignore_eos):
            return "stop"
        if params.stop and token < len(token_bytes):
            stops, text = [stop.encode() for stop in params.stop], sequence.text_tail + token_bytes[token]
            if any(stop in text for stop in stops):
                return "stop"
            sequence.text_tail = text[-max(map(len, stops)) :]
        if sequence.generated == params.max_tokens or len(sequence.token_ids) == self.max_context:
            return "length"
        return None

    def _report(self, sequences: list[Sequence]) -> list[Output | CompactOutput | Failure]:
        pieces: dict[int, list[Generation]] = defaultdict(list)
        requests: dict[int, Submit] = {}
        failed: set[int] = set()
        for sequence in sequences:
            piece, request = sequence.unsent, sequence.request
            scored = piece.prompt_log_probs if sequence.generated <= 1 else []
            if not math.isfinite(sum(piece.raw_log_probs[-1:] + piece.log_probs[-1:] + scored)):
                failed.add(request.request_id)
            elif piece.finish_reason or request.stream:
                requests[request.request_id] = request
                pieces[request.request_id].append(piece)
                sequence.unsent = Generation(index=piece.index)
                if piece.finish_reason:
                    if request.params.return_routing and self.model.shape.experts:
                        piece.routing = self.runner.routing(sequence)
                    self._scheduler.finish(sequence)
        for request_id in failed:
            self.abort(request_id)
        cause = f"the model's logits are not finite (weight version {self.weight_version})"
        outputs = [output_for(requests[number], found) for number, found in pieces.items() if number not in failed]
        return [*outputs, *(Failure(request_id, InferenceError.code, cause) for request_id in failed)]
