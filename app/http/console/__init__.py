"""The web console: its static files, and the middleware that serves them."""
