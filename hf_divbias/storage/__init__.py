"""The run folder: its files, its ledger of labels, and the migration of older formats."""
