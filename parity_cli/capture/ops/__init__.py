"""Recording every operator of a step as an op trace."""
