"""What programs import to use stagegraph."""
