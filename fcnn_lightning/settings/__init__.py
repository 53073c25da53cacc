"""What a run is told to do: parsing, presets, and which settings identify it."""
