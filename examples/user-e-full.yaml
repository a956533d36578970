# Every weight of a 7B Hebrew model, on one column of plain text. It uses the cards that it finds.
#   snugtune plan examples/user-e-full.yaml --gpu a100-80gb --gpus 2
model: dicta-il/dictalm2.0
data: prompts.csv  # 10 model-written rows; an .xlsx file does as well
out: runs/user-e
tune: full
batch_size: 8
max_length: 512
epochs: 3
learning_rate: 0.00002
eval_fraction: 0.1
eval_every: epoch
save_every: epoch
