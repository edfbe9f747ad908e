"""Plug-ins: each changes one thing about any host method that it suits, as in `podnet+geodl`."""
