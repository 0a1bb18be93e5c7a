"""Metrics, and the choice of a head."""
