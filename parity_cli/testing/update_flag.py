"""The flag of the pytest plugin, in a module that costs nothing to import."""

UPDATE_FLAG = "--parity-update-goldens"
