"""Models, cut into stages. Nothing here imports Ray, an HTTP library or `graph`."""
