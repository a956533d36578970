"""Trace memory, estimate time, choose a Plan."""
