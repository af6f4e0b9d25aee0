"""Users' files in."""
