"""The pool of heads, and one file for each kind. Features in, heads out, with no Trainer and no files."""
