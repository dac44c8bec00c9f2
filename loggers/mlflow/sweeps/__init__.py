"""A parent run, and what it says of its children."""
