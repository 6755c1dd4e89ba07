"""Makes man pages and shell completions from the option trees of CLI11 programs."""
