"""Parquet files: the format, its row groups, filters, Hive folders and remote reads. It imports pyarrow."""
