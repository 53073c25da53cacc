"""The net, its preprocessing, and how it learns."""
