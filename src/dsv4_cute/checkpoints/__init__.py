"""Private: reading checkpoints from disk."""
