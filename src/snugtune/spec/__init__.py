"""What a job is, how it is fitted, and the cards it can run on. Nothing here imports torch."""
