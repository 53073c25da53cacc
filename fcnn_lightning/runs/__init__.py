"""The run folder, and all that can be done with a trained model."""
