"""Models and runs as files: on the hub, in folders, and in safetensors. Nothing here runs a model."""
