"""Backbones, the bank of heads, and the exported classes."""
