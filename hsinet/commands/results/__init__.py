"""What a command leaves behind: its result, its run folder or files, and its lines on the terminal."""
