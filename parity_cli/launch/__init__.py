"""Starting training commands, and deciding which run comes next. It imports no torch."""
