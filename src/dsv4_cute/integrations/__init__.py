"""Adapters for other libraries: `transformers` and `expert_parallel`. Import the one you need."""
