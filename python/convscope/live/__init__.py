"""What runs inside the user's process: record, force, ban, apply, saving, launching a script."""
