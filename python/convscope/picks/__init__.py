"""The picks file, merging, and the cache."""
