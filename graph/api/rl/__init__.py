"""The routes for reinforcement learning: rollouts, weight updates, sleep and wake."""
