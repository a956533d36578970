# PPO on a 4-bit Llama-3-8B with long prompts and answers, rewarded by a sentiment BERT on the CPU.
# There is no memory setting: it fits a 16 GB T4, and uses a larger card to go faster.
#   snugtune plan examples/user-a-ppo.yaml --gpu t4
#   snugtune train examples/user-a-ppo.yaml --model runs/my-qlora-sft
# For prompts too many to load, pass a generator: snugtune.train("examples/user-a-ppo.yaml", data=prompts)
model: meta-llama/Meta-Llama-3-8B  # or the folder of an earlier run, whose adapter stays unmerged
task: ppo
quantize: nf4
data: reviews.jsonl  # 48 model-written prompts
reward: sentiment.py:grade
out: runs/user-a
batch_size: 16
max_prompt_length: 2048
max_new_tokens: 2560
max_steps: 200
save_every: 25
