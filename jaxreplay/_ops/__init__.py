"""The pure functions behind the methods of a buffer."""
