"""Turning settings into a finished run folder."""
