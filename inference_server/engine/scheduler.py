"""Decides which tokens the next step computes and which blocks they use. No tensors here."""

from collections import deque
from dataclasses import dataclass, field, replace

from inference_server.engine.blocks import BlockPool, block_key
from inference_server.engine.forecast import Forecast, ReplyLengths
from inference_server.engine.sequence import Sequence

_STEPS_BETWEEN_FORECASTS = 8  # while one has said that there is no room


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    start: int
    end: int


@dataclass
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) blocks, to copy before the step


class Scheduler:
    """First come, first served, once there is room for what the replies are likely to need.

    When blocks run out all the same, the newest sequence gives up its own, to recompute later.
    """

    def __init__(self, pool: BlockPool, block_size: int, batch_tokens: int) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._block_size = block_size
        self._batch_tokens = batch_tokens
        self._lengths = ReplyLengths()
        self._forecast: Forecast | None = None  # of this step
        self._steps_to_wait = 0
        self._postponed: list[Sequence] = []  # forks without room, which wait again once they have a first token

    def schedule(self) -> Plan:
        """The plan must be run: its tokens count as computed from here on."""
        plan, budget, preemptions = Plan(), self._batch_tokens, self.preemptions
        self._forecast, self._steps_to_wait = None, max(self._steps_to_wait - 1, 0)
        while self._postponed:
            if (fork := self._postponed.pop()).blocks:
                self._remove(fork)
                self.waiting.appendleft(fork)
        while budget and (len(plan.chunks) < len(self.running) or (self.preemptions == preemptions and self._admit())):
            sequence = self.running[len(plan.chunks)]
            end = min(len(sequence.token_ids), sequence.computed + budget)
            if self._reserve(sequence, end, plan):
                plan.chunks.append(Chunk(sequence, sequence.computed, end))
                budget -= end - sequence.computed
                self._advance(sequence, end)
            else:
                self._preempt_newest()
        return plan

    def fork(self, sequence: Sequence, count: int) -> list[Sequence]:
        """Further samples that continue from the same blocks. Each copies the last one when it first writes."""
        forks = [
            replace(
                sequence,
                token_ids=sequence.token_ids.copy(),
                blocks=sequence.blocks.copy(),
                block_keys=sequence.block_keys.copy(),
            )
            for _ in range(count)
        ]
        for block in sequence.blocks * count:
            self.pool.share(block)
        place = self.running.index(sequence) + 1
        self.running[place:place] = forks
        self._postponed += forks[sequence.admitted_samples - 1 :]
        return forks

    def finish(self, sequence: Sequence) -> None:
        self._lengths.note(sequence)
        self._remove(sequence)

    def abort(self, request_id: int) -> None:
        for sequence in [s for s in self.running if s.request.request_id == request_id]:
            self._remove(sequence)
        self.waiting = deque(s for s in self.waiting if s.request.request_id != request_id)

    def weights_changed(self, recompute: bool) -> None:
        """Nothing that the old weights computed can be found from now on."""
        while recompute and self.running:
            self._preempt_newest()
        for sequence in self.running:
            sequence.stale = True
        self.pool.forget_prefixes()

    def _admit(self) -> bool:
        if not self.waiting or (self._steps_to_wait and self.running):
            return False
        sequence = self.waiting[0]
        found = [] if sequence.needs_prompt_log_probs else self._find_prefix(sequence)
        needed = self._blocks_for(len(sequence.token_ids)) - sum(self.pool.references(block) > 0 for block in found)
        # One block of room for each running sequence keeps a newcomer from being preempted at once.
        if needed + len(self.running) > self.pool.available:
            return False
        sequence.admitted_samples = self._samples_with_room(sequence, needed)
        if not sequence.admitted_samples:
            return False
        for block in found:
            self.pool.share(block)
        sequence.blocks, sequence.computed, sequence.stale = found, len(found) * self._block_size, False
        if sequence.generated == 0:
            sequence.unsent.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _samples_with_room(self, sequence: Sequence, needed: int) -> int:
        self._forecast = self._forecast or Forecast(self._lengths, self.running, sequence, self._block_size)
        fitting = self._forecast.admit(sequence, (self.pool.available - needed) * self._block_size)
        if fitting < sequence.samples:
            self._steps_to_wait = _STEPS_BETWEEN_FORECASTS
        return fitting if self.running else max(fitting, 1)

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        found: list[int] = []
        # The last token is always computed, since its logits are needed.
        for index in range((len(sequence.token_ids) - 1) // self._block_size):
            block = self.pool.find(self._key(sequence, index))
            if block is None:
                break
            found.append(block)
        return found

    def _reserve(self, sequence: Sequence, end: int, plan: Plan) -> bool:
        blocks = sequence.blocks
        writes_to_shared = sequence.computed % self._block_size > 0 and self.pool.references(blocks[-1]) > 1
        missing = self._blocks_for(end) - len(blocks)
        if missing + writes_to_shared > self.pool.available:
            return False
        if writes_to_shared:
            shared, blocks[-1] = blocks[-1], self.pool.allocate()
            plan.copies.append((shared, blocks[-1]))
            self.pool.release(shared)
        blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def _advance(self, sequence: Sequence, end: int) -> None:
        # Published before they are computed: each layer stores all of a step's keys before any token attends,
        # so prompts that arrive together share a prefix within one step.
        if not sequence.stale:
            for index in range(sequence.computed // self._block_size, end // self._block_size):
                self.pool.publish(sequence.blocks[index], self._key(sequence, index))
        sequence.computed = end

    def _remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._release(sequence)

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix's end is evicted before its start
            self.pool.release(block)
        sequence.blocks, sequence.computed = [], 0

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys, size = sequence.block_keys, self._block_size
        while len(keys) <= index:
            start = len(keys) * size
            keys.append(block_key(keys[-1] if keys else b"", sequence.token_ids[start : start + size]))
        return keys[index]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
