"""From rows to a frozen backbone's features, and where those are kept."""
