# One case for each cause of running out. "# <-" marks the line that the finding must give.
fp32-by-default:
  cause: fp32-weights
  model: llama-7b
  gpu: rtx4090
  script: |
    import fire
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, DataCollatorForLanguageModeling
    from peft import LoraConfig, get_peft_model
    from datasets import load_dataset

    def train(base_model: str = "org/seven", micro: int = 1, cutoff_len: int = 256):
        tok = AutoTokenizer.from_pretrained(base_model)
        tok.pad_token_id = 0
        model = AutoModelForCausalLM.from_pretrained(base_model)  # <-
        model = get_peft_model(model, LoraConfig(r=8, task_type="CAUSAL_LM"))
        def tokenize(prompt):
            return tok(prompt, truncation=True, max_length=cutoff_len, padding=False)
        data = load_dataset("org/alpaca")["train"].shuffle().map(lambda p: tokenize(p["text"]))
        args = TrainingArguments("out", per_device_train_batch_size=micro, evaluation_strategy="no", bf16=True)
        Trainer(model, args, DataCollatorForLanguageModeling(tok, mlm=False), data).train()

    if __name__ == "__main__":
        fire.Fire(train)
adam-in-own-loop:
  cause: full-adam-state
  model: llama-1b
  gpu: t4
  script: |
    import torch, transformers
    from torch.utils.data import DataLoader, Dataset

    class Poems(Dataset):
        def __init__(self, lines, tokenizer, n=128):
            self.lines, self.tokenizer, self.n = lines, tokenizer, n
        def __len__(self):
            return len(self.lines)
        def __getitem__(self, i):
            return self.tokenizer(self.lines[i], max_length=self.n, truncation=True, return_tensors="pt")["input_ids"][0]

    tk = transformers.AutoTokenizer.from_pretrained("org/one")
    net = transformers.AutoModelForCausalLM.from_pretrained("org/one", dtype=torch.float32).cuda()
    opt = torch.optim.AdamW(net.parameters(), lr=1e-5)  # <-
    for ids in DataLoader(Poems(open("poems.txt").readlines(), tk), shuffle=True):
        net(ids.cuda(), labels=ids.cuda()).loss.backward()
        opt.step(); opt.zero_grad()
    net.save_pretrained("poet")
batch-from-the-command-line:
  cause: batch-x-length
  model: bert
  gpu: t4
  launch: python script.py --bs 256
  script: |
    import argparse
    from datasets import load_dataset
    from transformers import *
    ap = argparse.ArgumentParser()
    ap.add_argument("--bs", type=int, required=True)
    a, _ = ap.parse_known_args()
    tok = BertTokenizerFast.from_pretrained("bert-base-uncased")
    ds = load_dataset("org/reviews").map(lambda x: tok(x["text"], truncation=True), batched=True)
    m = BertForSequenceClassification.from_pretrained("bert-base-uncased")
    t = Trainer(m, TrainingArguments("o", per_device_train_batch_size=a.bs, fp16=True),  # <-
                train_dataset=ds["train"], processing_class=tok)
    t.train()
checkpointing-off-in-a-yaml-file:
  cause: no-gradient-checkpointing
  model: llama-7b
  gpu: rtx3090
  files:
    run.yaml: "model: org/seven\ntrain: {output_dir: o, per_device_train_batch_size: 1, max_length: 4096}\n"
  script: |
    import torch, yaml
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer
    with open("run.yaml") as f:
        cfg = yaml.safe_load(f)
    model = AutoModelForCausalLM.from_pretrained(cfg["model"], dtype=torch.bfloat16)
    args = SFTConfig(**cfg["train"], gradient_checkpointing=False)  # <-
    SFTTrainer(model, args, train_dataset=get_rows(), peft_config=LoraConfig(target_modules="all-linear")).train()
logits-of-a-small-model:
  cause: large-vocab-logits
  model: qwen-0.5b
  gpu: t4
  transformers: "4.51"
  error: >-
    OutOfMemoryError: CUDA out of memory. Tried to allocate 4.64 GiB. GPU 0 has a total capacity of 14.74 GiB of which
    3.10 GiB is free. Process 77 has 11.64 GiB memory in use. Of the allocated memory 10.90 GiB is allocated by PyTorch,
    and 620.00 MiB is reserved by PyTorch but unallocated.
  cells:
    - |
      %%capture
      !pip install -U trl \
          peft
    - |
      %%bash
      nvidia-smi | head
    - |
      from trl import SFTTrainer, SFTConfig
      from peft import LoraConfig
      from datasets import load_dataset
      %env WANDB_MODE=offline
      trainer = SFTTrainer("org/half", train_dataset=load_dataset("org/chats", split="train"), peft_config=LoraConfig(),  # <-
                           args=SFTConfig("out", gradient_checkpointing=True, fp16=True))
    - "%time trainer.train()"
predict-keeps-logits:
  cause: eval-logits-gathered
  model: gpt2
  gpu: t4
  script: |
    from transformers import GPT2LMHeadModel, GPT2TokenizerFast, Trainer, TrainingArguments, default_data_collator
    from datasets import load_dataset
    block = 256
    tok = GPT2TokenizerFast.from_pretrained("gpt2")
    def group(examples):
        joined = {k: sum(examples[k], []) for k in examples.keys()}
        total = (len(joined["input_ids"]) // block) * block
        out = {k: [t[i : i + block] for i in range(0, total, block)] for k, t in joined.items()}
        out["labels"] = out["input_ids"].copy()
        return out
    raw = load_dataset("org/wiki")
    lm = raw.map(lambda e: tok(e["text"]), batched=True).map(group, batched=True)
    def metrics(p):
        return {"acc": (p.predictions.argmax(-1) == p.label_ids).mean()}
    trainer = Trainer(
        model=GPT2LMHeadModel.from_pretrained("gpt2"),
        args=TrainingArguments("o", eval_strategy="epoch"),
        train_dataset=lm["train"], eval_dataset=lm["validation"].select(range(1000)),
        data_collator=default_data_collator,
        compute_metrics=metrics,  # <-
    )
    trainer.train()
prompt-and-answer-uncut:
  cause: no-truncation
  model: llama-7b
  gpu: rtx4090
  script: |
    import torch, datasets, peft
    import transformers as T
    tok = T.AutoTokenizer.from_pretrained("org/seven")
    model = T.AutoModelForCausalLM.from_pretrained("org/seven", dtype="auto", device_map="auto")
    model = peft.get_peft_model(model, peft.LoraConfig(r=8))
    def encode(ex):
        p = tok(ex["question"], max_length=256, truncation=True)["input_ids"]
        a = tok.encode(ex["answer"], add_special_tokens=False)  # <-
        return {"input_ids": p + a + [tok.eos_token_id], "labels": [-100] * len(p) + a + [tok.eos_token_id]}
    rows = datasets.load_dataset("json", data_files={"train": "qa.json"})["train"].map(encode)
    T.Trainer(model=model, train_dataset=rows, data_collator=T.DataCollatorForSeq2Seq(tok),
              args=T.TrainingArguments("o", per_device_train_batch_size=4, bf16=True, gradient_checkpointing=True)).train()
padding-does-not-cut:
  cause: max-length-without-truncation
  model: llama-1b
  gpu: l4
  script: |
    from functools import partial
    from datasets import load_dataset
    from peft import get_peft_model, LoraConfig
    from transformers import AutoModelForSequenceClassification as M, AutoTokenizer, Trainer, TrainingArguments
    def prep(batch, tokenizer, size):
        return tokenizer(batch["body"], padding="max_length", max_length=size)  # <-
    tok = AutoTokenizer.from_pretrained("org/one")
    ds = load_dataset("org/mails", split="train").map(partial(prep, tokenizer=tok, size=256), batched=True)
    model = get_peft_model(M.from_pretrained("org/one", num_labels=4), LoraConfig(task_type="SEQ_CLS"))
    Trainer(model, TrainingArguments("o"), train_dataset=ds, processing_class=tok).train()
padded-to-the-whole-context:
  cause: pad-to-max-length
  model: llama-8b
  gpu: a100-40gb
  files:
    short.jsonl: '{"text": "A short row, as all of them are."}'
  script: |
    import torch
    from datasets import load_dataset
    from peft import get_peft_model, LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainingArguments
    tok = AutoTokenizer.from_pretrained("org/eight", pad_token="<|reserved_0|>")
    def f(x):
        return tok(x["text"], padding="max_length", truncation=True, max_length=8192)  # <-
    ds = load_dataset("json", data_files="short.jsonl")["train"].map(f)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("org/eight", dtype=torch.bfloat16), LoraConfig())
    Trainer(model, TrainingArguments("o", per_device_train_batch_size=2, gradient_checkpointing=True, bf16=True),
            DataCollatorForLanguageModeling(tok, mlm=False), ds).train()
deep-copied-reference:
  cause: reference-model-copy
  model: llama-7b
  gpu: rtx4090
  script: |
    import copy, torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer
    model = AutoModelForCausalLM.from_pretrained("org/seven", dtype=torch.bfloat16)
    ref = copy.deepcopy(model)  # <-
    DPOTrainer(model=model, ref_model=ref, peft_config=LoraConfig(), train_dataset=pairs,
               args=DPOConfig("o", per_device_train_batch_size=1, max_length=512)).train()
many-long-samples:
  cause: rollout-kv-cache
  model: llama-7b
  gpu: a100-40gb
  script: |
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer
    def shorter(completions, **_):
        return [-len(c) for c in completions]
    config = GRPOConfig(
        per_device_train_batch_size=1, gradient_accumulation_steps=64, num_generations=8,
        max_completion_length=2048,  # <-
        model_init_kwargs={"dtype": "bfloat16"},
    )
    GRPOTrainer("org/seven", shorter, config, train_dataset=prompts, peft_config=LoraConfig()).train()
eager-asked-for:
  cause: eager-attention
  model: llama-7b
  gpu: rtx4090
  script: |
    from dataclasses import dataclass
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer
    @dataclass
    class Base:
        name: str = "org/seven"
        window: int = 1024
    @dataclass
    class Long(Base):
        flash: bool = False
        def __post_init__(self):
            self.window *= 6
    c = Long()
    kw = {"dtype": torch.bfloat16}
    kw["attn_implementation"] = "flash_attention_2" if c.flash else "eager"  # <-
    SFTTrainer(AutoModelForCausalLM.from_pretrained(c.name, **kw), train_dataset=books, peft_config=LoraConfig(),
               args=SFTConfig(max_length=c.window, packing=True, per_device_train_batch_size=1)).train()
data-parallel-by-hand:
  cause: data-parallel-gather
  model: qwen-0.5b
  gpu: rtx4090
  gpus: 8
  script: |
    import torch
    from torch import nn
    from transformers import AutoModelForCausalLM
    BATCH_SIZE, SEQ_LEN = 32, 512
    model = AutoModelForCausalLM.from_pretrained("org/half", dtype=torch.float32)
    if torch.cuda.device_count() > 1:
        model = nn.DataParallel(model)  # <-
    model.cuda()
    opt = torch.optim.Adam(model.parameters())
    for x in stream(BATCH_SIZE, SEQ_LEN):
        opt.zero_grad()
        model(x, labels=x).loss.mean().backward()
        opt.step()
    torch.save(model.module.state_dict(), "w.pt")
device-map-zero-under-a-launcher:
  cause: all-ranks-on-gpu0
  model: llama-7b
  gpu: a10g
  launch: accelerate launch --num_processes=4 script.py
  script: |
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer
    q = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained("org/seven", quantization_config=q, device_map={"": 0})  # <-
    SFTTrainer(model, SFTConfig(per_device_train_batch_size=1), train_dataset=rows, peft_config=LoraConfig()).train()
a-neighbour-on-the-card:
  cause: other-process
  model: llama-7b
  error: >-
    torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 86.00 MiB. GPU 0 has a total capacity of 39.39 GiB of
    which 40.00 MiB is free. Process 11 has 30.00 GiB memory in use. Including non-PyTorch memory, this process has 9.35
    GiB memory in use. Of the allocated memory 8.90 GiB is allocated by PyTorch, and 12.00 MiB is reserved by PyTorch but unallocated.
  script: &fitting |
    import torch
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer
    args = SFTConfig(per_device_train_batch_size=8, max_length=2048, model_init_kwargs=dict(dtype=torch.bfloat16))
    SFTTrainer("org/seven", args, train_dataset=rows, peft_config=LoraConfig()).train()
splintered:
  cause: fragmentation
  model: llama-7b
  error: >-
    torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.95 GiB. GPU 0 has a total capacity of 39.39 GiB of
    which 1.00 GiB is free. Including non-PyTorch memory, this process has 38.39 GiB memory in use. Of the allocated
    memory 21.00 GiB is allocated by PyTorch, and 16.90 GiB is reserved by PyTorch but unallocated.
  script: *fitting
a-smaller-card-was-handed-out:
  cause: card-smaller-than-believed
  model: llama-7b
  gpu: a100-40gb
  error: >-
    torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 344.00 MiB. GPU 0 has a total capacity of 14.74 GiB of
    which 90.00 MiB is free. Process 5 has 14.65 GiB memory in use. Of the allocated memory 14.40 GiB is allocated by
    PyTorch, and 110.00 MiB is reserved by PyTorch but unallocated.
  script: *fitting
embeddings-beside-the-adapter:
  cause: trained-embeddings
  model: llama-8b
  gpu: t4
  script: |
    import torch
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer
    class Tuner:
        def __init__(self, name):
            four = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)
            self.model = AutoModelForCausalLM.from_pretrained(name, quantization_config=four)
            self.model = prepare_model_for_kbit_training(self.model)
        def run(self, rows):
            lora = LoraConfig(r=8, modules_to_save=["lm_head", "embed_tokens"])  # <-
            args = SFTConfig(per_device_train_batch_size=1, max_length=512, fp16=True)
            SFTTrainer(get_peft_model(self.model, lora), args, train_dataset=rows).train()
    Tuner("org/eight").run(load())
prepared-without-being-quantised:
  cause: kbit-prepare-upcast
  model: llama-7b
  gpu: rtx4090
  script: |
    import os, torch
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer
    four_bit = os.environ.get("FOUR_BIT", "0") == "1"
    quant = BitsAndBytesConfig(load_in_4bit=True) if four_bit else None
    model = AutoModelForCausalLM.from_pretrained("org/seven", dtype=torch.bfloat16, quantization_config=quant)
    model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig())  # <-
    SFTTrainer(model, SFTConfig(per_device_train_batch_size=2), train_dataset=rows).train()
validation-with-autograd:
  cause: eval-without-no-grad
  model: bert
  gpu: rtx4060
  script: |
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset
    from transformers import AutoModel, AutoTokenizer
    class Classifier(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.bert = AutoModel.from_pretrained("bert-base-uncased")
            self.out = nn.Linear(768, classes)
        def forward(self, ids, mask):
            return self.out(self.bert(ids, attention_mask=mask).pooler_output)
    def loader(texts, labels, size):
        enc = AutoTokenizer.from_pretrained("bert-base-uncased")(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return DataLoader(TensorDataset(enc.input_ids, enc.attention_mask, torch.tensor(labels)), batch_size=size)
    model = Classifier(3).to("cuda")
    opt = torch.optim.AdamW(model.parameters(), 2e-5)
    for epoch in range(3):
        for ids, mask, y in loader(train_x, train_y, 8):
            nn.functional.cross_entropy(model(ids, mask), y).backward()
            opt.step()
        model.eval()
        right = 0
        for ids, mask, y in loader(dev_x, dev_y, 64):
            scores = model(ids, mask)  # <-
            right += (scores.argmax(1) == y).sum().item()
    torch.save(model.state_dict(), "m.pt")
checkpoint-stays-on-the-card:
  cause: resume-copy-on-gpu
  model: llama-1b
  gpu: a100-40gb
  script: |
    import torch
    from accelerate import Accelerator
    from transformers import AutoModelForCausalLM
    def main(resume="last.pt", batch_size=4, seq_len=1024):
        acc = Accelerator(mixed_precision="bf16")
        model = AutoModelForCausalLM.from_pretrained("org/one", dtype=torch.float32)
        opt = torch.optim.AdamW(model.parameters(), fused=True)
        model, opt = acc.prepare(model, opt)
        if resume:
            state = torch.load(resume)  # <-
            model.load_state_dict(state["model"])
            opt.load_state_dict(state["opt"])
        while True:
            x = next_batch(batch_size, seq_len)
            acc.backward(model(x, labels=x).loss)
            opt.step()
            acc.save_state()
    main()
merged-while-the-trainer-lives:
  cause: merge-second-copy
  model: llama-7b
  gpu: t4
  script: |
    import gc, torch
    from peft import AutoPeftModelForCausalLM, LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer
    model = AutoModelForCausalLM.from_pretrained("org/seven", quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    trainer = SFTTrainer(model, SFTConfig("o", per_device_train_batch_size=1), train_dataset=rows, peft_config=LoraConfig())
    trainer.train()
    trainer.save_model()
    del model
    gc.collect()
    merged = AutoPeftModelForCausalLM.from_pretrained("o", dtype=torch.float16, device_map="cuda").merge_and_unload()  # <-
    merged.push_to_hub("me/tuned")
