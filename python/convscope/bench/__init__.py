"""Something that can build, time and check candidates: in this process, or in a worker."""
