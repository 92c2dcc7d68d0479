"""A calibration in use: its checks against the lab, the choice of assays, and other instruments."""
