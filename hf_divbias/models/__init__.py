"""Backbones, heads, and the cache of frozen features."""
