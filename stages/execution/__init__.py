"""How a torch stage runs: devices, CUDA graphs, quantisation, offloading and ranks."""
