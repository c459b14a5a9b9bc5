"""What follows from rows and measurements. It is arithmetic alone, so a page can show it."""
