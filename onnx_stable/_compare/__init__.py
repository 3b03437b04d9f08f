"""Two runs of a model, compared: the one measure of error, and where the runs part."""
