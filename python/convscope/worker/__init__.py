"""The worker process in which candidates run, and the parent's side of it."""
