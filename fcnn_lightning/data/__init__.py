"""Images: their formats, finding and downloading them, and serving them as batches."""
