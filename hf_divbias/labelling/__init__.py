"""The page for labelling."""
