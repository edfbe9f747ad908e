"""Task-incremental methods: each task has a descriptor, which is given at prediction too."""
