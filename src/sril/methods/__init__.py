"""Methods: each says what to optimise and what to keep, and leaves the rest to the loop."""
