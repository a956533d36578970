"""From a chat to text, through the model's chat template, with the ranges that are trained."""
