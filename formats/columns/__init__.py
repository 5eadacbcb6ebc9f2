"""Elements in memory: blocks of columns, trees of values, and batching, padding and unbatching them."""
