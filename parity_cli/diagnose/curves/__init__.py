"""What logged scalars show."""
