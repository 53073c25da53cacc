"""Scripts to read and to try: the quick recipe in one file, and two slow scripts to diagnose."""
