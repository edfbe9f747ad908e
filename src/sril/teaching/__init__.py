"""`sril serve --teach`: the browser page, and the routes through which it changes a model."""
