"""A `Dataset` under a training framework, with its place kept in the framework's own checkpoints.

Each framework has one module here, and an extra of the same name. Importing this package imports none of them.
"""

__all__: list[str] = []
