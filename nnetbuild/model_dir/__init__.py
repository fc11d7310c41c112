"""Internal. The files of a model directory, in each layout."""
