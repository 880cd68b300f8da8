"""All that is stored of a data set: its replies, runs and versions."""
