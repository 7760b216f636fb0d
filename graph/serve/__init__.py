"""Everything that runs on Ray Serve: replicas, handles, routing and autoscaling."""
