"""An export on its way to other programs: llama.cpp, Ollama and the hub."""
