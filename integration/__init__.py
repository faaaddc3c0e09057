"""Tests against heavy frameworks and pretrained models. `make integration` runs them."""
