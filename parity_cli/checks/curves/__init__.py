"""Scalar curves: choose the pairs, line up their steps, and judge the gaps."""
