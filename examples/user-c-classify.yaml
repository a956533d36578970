# Gemma-2B in 4 bits as a classifier, 128 rows an update. Labels run 1 to 7, and label_text names them.
# It needs under 10 GiB. From pandas: snugtune.train("examples/user-c-classify.yaml", data=train, eval_data=test)
model: google/gemma-2b
task: classify
data: tickets.csv  # 21 model-written, model-labelled rows
out: runs/user-c
quantize: nf4
lora_rank: 4
lora_alpha: 16
lora_dropout: 0.1
lora_targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj]
batch_size: 128
max_length: 512
learning_rate: 0.00002
weight_decay: 0.01
