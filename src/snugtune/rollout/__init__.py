"""Sampling from the weights being trained, and scoring what was sampled."""
