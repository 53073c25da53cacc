"""Reading a script's source: its calls, where their values come from, and its loops."""
