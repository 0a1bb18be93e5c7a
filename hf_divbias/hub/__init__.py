"""What leaves the project: exported models, cards and uploads."""
