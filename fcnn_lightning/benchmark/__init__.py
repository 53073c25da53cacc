"""Measuring this package against its alternatives."""
