"""Scripts to try the diagnosis on."""
