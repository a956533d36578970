"""Build, load, place, run and save transformers models."""
