"""Bytes in files: paths and URLs, local and remote stores, decompression, and the file of a disk cache."""
