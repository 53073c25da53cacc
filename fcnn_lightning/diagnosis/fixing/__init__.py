"""`diagnose --fix`: editing a copy of a script, and measuring what that gains."""
