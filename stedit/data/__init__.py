"""Samples, synthetic scenes, the shard format and the batch sampler."""
