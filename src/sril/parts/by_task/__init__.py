"""Parts of the methods that are told the task."""
