"""Plan nodes that transform a pipeline, one a file."""
