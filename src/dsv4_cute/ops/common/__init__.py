"""What the families of operations share. Nothing here imports a family."""
