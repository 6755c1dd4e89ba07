"""Finding a daemon, and running a private one."""
