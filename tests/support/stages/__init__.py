"""Small stages that import no torch, for tests of the step loop and of calls to stages."""
