"""`rollbook view`: server.py has the routes, and static/ has the page, which never inserts a run's text as markup."""
