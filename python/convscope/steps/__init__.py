"""Timing a running job."""
