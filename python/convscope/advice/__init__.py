"""explain and advise."""
