"""A module for each wire protocol. Each only translates, to and from the gateway."""
