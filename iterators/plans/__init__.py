"""What describes a pipeline: nodes, specs, random keys, and the context in which a node is opened."""
