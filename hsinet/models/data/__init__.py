"""What models learn from: tasks, their samples, and a study of them on common folds."""
