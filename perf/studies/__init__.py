"""Measurements that stand alone. `./dev bench-study NAME` runs one."""
