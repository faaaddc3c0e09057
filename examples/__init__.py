"""Small programs that use parity. Run them from the project's root."""
