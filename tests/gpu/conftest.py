# These tests need the simulated GPU, which changes torch permanently. test_gpu.py runs them in their own process.
collect_ignore = ["on_card"]
