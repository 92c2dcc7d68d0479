"""Launchers: threads of this process, or the workers of a Dask cluster. Nothing here imports torch."""
