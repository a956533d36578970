"""Load, adapt, place and save transformers models. The only room that knows model families."""
