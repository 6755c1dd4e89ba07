"""What every benchmark shares: servers and drivers, trials, tables and charts."""
