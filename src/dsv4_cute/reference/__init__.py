"""Private: one plain torch function for each operation. This is the CPU path."""
