"""The one training loop. It alone knows about backward, precision, devices and compilation."""
