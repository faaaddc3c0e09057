"""What differing settings show."""
