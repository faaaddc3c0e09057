"""What counts as agreement: tolerances, rules, gates and measured noise."""
