"""Carrying out runs and turns, and acting on those of other processes."""
