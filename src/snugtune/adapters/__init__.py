"""LoRA adapters on a model's linear layers."""
