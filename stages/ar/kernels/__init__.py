"""The Triton kernels of a decode step. They are imported on first use, since a CPU has no Triton."""
