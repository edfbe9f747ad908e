"""Classifiers that are solved for and not trained, and the statistics behind them."""
