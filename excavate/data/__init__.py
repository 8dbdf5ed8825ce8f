"""The built-in tasks, and the checks on what users bring."""
