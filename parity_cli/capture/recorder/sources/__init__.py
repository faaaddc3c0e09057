"""Where each framework keeps a parameter's value, gradient and optimizer state."""
