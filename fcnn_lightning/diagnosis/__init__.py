"""Finding out why a training script is slow."""
