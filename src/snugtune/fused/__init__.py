"""Llama's kind of decoder layer as a few fused steps, each with its backward pass written out."""
