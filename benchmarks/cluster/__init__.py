"""Scenarios on a cluster of several nodes. Each gives figures, and raises if its promise is broken."""
