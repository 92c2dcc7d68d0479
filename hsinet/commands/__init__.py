"""One module for each command, and what only they share: settings on the way in, results on the way out."""
