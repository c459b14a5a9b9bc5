"""What functions return and commands print, and their files."""
