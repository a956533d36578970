# Falcon-7B, unquantised, in float16. It fits a 16 GB V100.
#   snugtune plan examples/user-d-falcon.yaml --gpu v100-16gb --host-memory 12GiB
model: tiiuae/falcon-7b-instruct
data: faq.csv  # 10 model-written rows
out: runs/user-d
dtype: float16
batch_size: 16
max_length: 2048
