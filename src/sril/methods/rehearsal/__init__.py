"""Class-incremental methods that train a network and replay stored exemplars: a paper a file."""
