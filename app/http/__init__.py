"""The HTTP API: a folder for each protocol, which translates its requests into calls of the gateway."""
