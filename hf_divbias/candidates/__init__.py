"""Features in, heads out, with no Trainer loop."""
