"""Metrics, intervals, and signs of spurious correlations and distribution shift."""
