"""Compiled code, and all that leans on the private classes of Dynamo and Inductor."""
