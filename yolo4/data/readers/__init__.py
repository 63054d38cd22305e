"""One reader for each data set format, and the path handling that they share."""
