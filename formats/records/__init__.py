"""What every file format provides: reading records in order from any place, and by number through an index."""
