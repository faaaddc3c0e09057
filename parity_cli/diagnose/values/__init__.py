"""What two sets of values show, whichever evidence holds them."""
