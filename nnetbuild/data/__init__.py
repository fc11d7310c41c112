"""Internal. Data directories, audio, features and training chunks."""
