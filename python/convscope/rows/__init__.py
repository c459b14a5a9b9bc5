"""A recording's row, its kernels and its check."""
