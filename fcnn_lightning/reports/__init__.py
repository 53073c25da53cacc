"""Figures, pages and tables about runs."""
