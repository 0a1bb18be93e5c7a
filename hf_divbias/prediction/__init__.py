"""Run any trained classifier on a user's rows."""
