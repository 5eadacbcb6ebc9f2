"""The saved form of an iterator, its comparison with a pipeline, and the migration of older versions."""
