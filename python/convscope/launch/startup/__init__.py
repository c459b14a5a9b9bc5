"""A folder for PYTHONPATH, where Python finds our `sitecustomize` and nothing else."""
