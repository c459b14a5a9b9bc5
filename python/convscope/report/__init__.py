"""Reports on saved results. They only read, and need no GPU, torch or extension."""
