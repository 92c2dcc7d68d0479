"""``roi=objects``: seeds, leaves or other things on a tray, each with a row of its own."""
