"""Keeping a catalogue healthy: wrong labels, unlabelled piles, look-alikes and rebuilding."""
