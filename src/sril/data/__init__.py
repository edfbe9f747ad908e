"""From files, arrays and data sets to labelled pixels of one size."""
