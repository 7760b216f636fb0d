"""What the routes share: reading bodies, error replies and streaming."""
