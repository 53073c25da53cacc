"""Scripts to read and to try: the quick recipe in one file, and a slow script to diagnose."""
