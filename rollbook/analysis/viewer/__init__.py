"""`rollbook view`: `server` holds the routes, and `static/` the page, which puts all that it gets into text nodes."""
