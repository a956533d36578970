# Teach a small chat model to turn a café order into JSON. It runs on a CPU.
#   snugtune train examples/quickstart.yaml
#   snugtune predict runs/quickstart --text "Three small mochas to go, please."
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: orders.jsonl  # 96 model-written rows
out: runs/quickstart
eval_fraction: 0.08
batch_size: 4
learning_rate: 0.001
