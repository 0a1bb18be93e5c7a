"""Splits, columns and rows: from what users have to what models read."""
