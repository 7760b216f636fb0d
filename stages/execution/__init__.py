"""How a torch stage runs: its device, loading, compilation, CUDA graphs, quantisation, offloading and ranks."""
