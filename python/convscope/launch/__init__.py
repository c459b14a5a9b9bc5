"""Running a script, and following its ranks."""
