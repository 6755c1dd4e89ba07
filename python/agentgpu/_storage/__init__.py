"""What is stored of a run, and the ways to reach it."""
