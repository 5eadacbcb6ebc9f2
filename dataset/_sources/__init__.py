"""Plan nodes that start a pipeline, one a file."""
