"""Simulated trials and scans whose true values are known, for the demo, the tutorials, tests and benchmarks."""
