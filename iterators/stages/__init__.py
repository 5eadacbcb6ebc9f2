"""The streams that sources and operators are built on."""
