"""Deals time among problems, for tune and auto."""
