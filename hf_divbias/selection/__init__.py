"""Active learning: which rows to query, which head to take, and how sure that is."""
