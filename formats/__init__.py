"""Internal: bytes to columns and back. Imports nothing else of Feedline's."""
