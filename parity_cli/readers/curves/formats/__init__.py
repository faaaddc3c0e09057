"""One module for each format of curves. `registry.py` lists them."""
