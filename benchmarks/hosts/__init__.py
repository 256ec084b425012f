"""Faults on a Ray cluster of three hosts, each in network and mount namespaces of its own."""
