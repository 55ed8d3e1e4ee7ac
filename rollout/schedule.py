"""Which task a group plays. All of it follows from the seed and the group's index, so there is no cursor to save."""

import hashlib
import json
import math
from collections.abc import Sequence
from fractions import Fraction

_FEISTEL_ROUNDS = 6


def derive_seed(*parts: object) -> int:
    """63 bits that depend on every part, and on nothing else."""
    digest = hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def permute(position: int, size: int, seed: int) -> int:
    """The item at `position` of a random order of range(size), in constant time and memory."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:  # a Feistel network permutes 2**(2*half) values; repeating it leads back into the range
        left, right = position >> half, position & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (derive_seed(seed, turn, right) & mask)
        position = left << half | right
        if position < size:
            return position


def interleave(index: int, weights: Sequence[float]) -> tuple[int, int]:
    """The environment of group `index`, and how many groups it had before. Each is spread evenly by weight."""
    shares = [Fraction(weight) for weight in weights]
    for chosen, weight in enumerate(shares):
        share = weight / sum(shares[chosen:])
        before, after = (math.floor(count * share + Fraction(1, 2)) for count in (index, index + 1))
        if after > before:
            return chosen, before
        index -= before
    raise AssertionError("the last environment with any weight takes all that is left")
