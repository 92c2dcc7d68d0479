"""Run folders: writing them, reading them back, and the rule for replacing files."""
