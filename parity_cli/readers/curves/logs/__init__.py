"""The general reader of console logs: it finds the records from the log itself."""
