"""What the families of kernels share. Nothing here imports a family."""
