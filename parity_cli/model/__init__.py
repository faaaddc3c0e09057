"""Small immutable records shared by every layer."""
