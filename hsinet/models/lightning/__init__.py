"""What makes a model an ordinary Lightning module: its steps and scores, its rows, and its checkpoints."""
