"""The indexer's scores and its key cache."""
