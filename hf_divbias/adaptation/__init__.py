"""Adapting a classifier to shifted data with a few labels: arrays in, arrays out. See docs/adaptation.md."""
