"""The indexer of sparse attention, which scores keys and chooses the best."""
