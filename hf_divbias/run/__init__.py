"""A run: its settings, its folder, and the verbs on it."""
