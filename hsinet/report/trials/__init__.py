"""The reports of ``blup`` and ``select``."""
