"""Following stored runs from any process: `Runtime.watch` and `Runtime.get`."""
