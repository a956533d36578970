"""Fine-tune language models without running out of memory."""
