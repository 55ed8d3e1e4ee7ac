"""The engine's attention, over a paged KV cache."""
