"""Methods that fit a classifier in closed form, on a backbone that never trains."""
