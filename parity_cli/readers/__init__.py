"""One small module for each file format. Evidence is validated once, here."""
