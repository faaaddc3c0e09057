"""Maps: which tensors of two layouts belong together, and how one is made from the other."""
