"""The Example and SequenceExample protocol buffers: their features, parsing and encoding."""
