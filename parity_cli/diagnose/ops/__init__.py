"""What op traces show."""
