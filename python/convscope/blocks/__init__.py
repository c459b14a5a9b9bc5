"""record, force, ban and apply."""
