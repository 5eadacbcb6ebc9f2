"""The public file sources, and the methods that write files or look inside them."""
