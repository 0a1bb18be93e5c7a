"""The settings of a run, and how defaults, recipes and flags are combined."""
