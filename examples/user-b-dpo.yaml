# DPO on Gemma-2-2B with adapters on all seven projections. It needs under 10 GiB.
#   snugtune train examples/user-b-dpo.yaml --data my-pairs.jsonl
model: google/gemma-2-2b
task: dpo
data: help-pairs.jsonl  # 20 model-written pairs
out: runs/user-b
lora_rank: 16
lora_alpha: 16
lora_dropout: 0.05
batch_size: 8
max_prompt_length: 1380
max_length: 4096
learning_rate: 0.00008
schedule: cosine
warmup: 10
max_steps: 100
eval_fraction: 0.1
eval_every: 0.2
report_to: wandb  # needs `pip install wandb`
