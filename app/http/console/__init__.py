"""The web console: its static files, its Markdown renderer, and the examples of `/docs`."""
