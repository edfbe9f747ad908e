"""`sril serve`: predictions over HTTP from a model that follows its updates. Imports no torch."""
