"""What the commands that take a saved model read for it: tables, or scans as its own were read."""
