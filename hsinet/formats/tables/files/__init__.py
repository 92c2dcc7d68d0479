"""The kinds of table file, and how the table is found among their cells."""
