"""The work behind explain and advise: running a script, and measuring."""
