"""Markov chains: their stationary distributions, their mixing, and sums along them."""
