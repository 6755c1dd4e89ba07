"""An event loop's connection to the daemon, and the tasks and threads that work for it."""
