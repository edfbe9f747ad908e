"""What methods are made of: memories, losses, update rules, stages and fitted classifiers."""
