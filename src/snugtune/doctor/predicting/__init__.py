"""Predict a Setup's peak by tracing the stock model on `meta`. Only this part of the doctor imports torch."""
