"""Users' files in, and exports out."""
