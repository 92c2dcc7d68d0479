"""The files that hsinet writes and reads back. Each format has a version."""
