"""What every request passes through: authentication, origin checks, limits, draining and metrics."""
