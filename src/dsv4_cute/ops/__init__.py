"""Private: the runner layer. Each operation checks its input, plans, allocates and launches."""
