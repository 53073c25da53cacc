"""The user's own net, module and callbacks: finding them, trying them, and telling whether they were edited."""
