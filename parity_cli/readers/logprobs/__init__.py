"""Log-probabilities of sampled tokens, one sequence at a time, from rows or from arrays."""
