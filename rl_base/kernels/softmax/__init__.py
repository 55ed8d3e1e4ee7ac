"""The trainer's log-softmax and entropy, over a shard of the vocabulary."""
