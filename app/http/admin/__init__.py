"""The routes that report on the server or change it."""
