"""What whole tensors show, traced or saved."""
