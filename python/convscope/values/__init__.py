"""Problems, ids, units, files and tables. No torch."""
