"""A config and a Trainer for each method, on one base."""
