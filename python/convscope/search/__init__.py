"""Timing rules, candidate order and the tuner: plain logic that knows only Bench."""
