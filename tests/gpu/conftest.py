# These tests need the stand-in for a GPU, which changes torch for good. test_gpu.py gives them a process of their own.
collect_ignore = ["on_card"]
