"""The compressor, which pools groups of tokens into cache entries."""
