# GRPO on sums and differences, with an exact-match reward. It runs on a CPU.
#   snugtune train examples/grpo-arithmetic.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: grpo
data: arithmetic.jsonl  # 160 generated rows
reward: arithmetic.py:exact
out: runs/grpo-arithmetic
max_new_tokens: 12
max_steps: 20
learning_rate: 0.0005
eval_fraction: 0.2
