"""Kernels that use only instructions common to Hopper and Blackwell."""
