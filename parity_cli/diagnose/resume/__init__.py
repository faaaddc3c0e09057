"""What all the evidence together shows of a resume."""
