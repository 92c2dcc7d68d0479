"""A calibration in use: its checks against the lab, suspect samples, the choice of assays, and other instruments."""
