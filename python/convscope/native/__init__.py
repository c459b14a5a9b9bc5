"""Builds and loads the C++ parts."""
