# Faults that hide in callbacks, subclasses, launchers and attributes, and sound scripts that look like them.

embeddings-unfrozen-by-name:
  cause: trained-embeddings
  model: llama-8b
  memory: 23.65GiB
  error: >-
    torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.03 GiB. GPU 0 has a total capacity of 23.65 GiB
    of which 610.00 MiB is free. Including non-PyTorch memory, this process has 23.04 GiB memory in use. Of the
    allocated memory 22.40 GiB is allocated by PyTorch, and 190.00 MiB is reserved by PyTorch but unallocated.
  script: |
    import torch
    from datasets import load_dataset
    from transformers import *
    from peft import LoraConfig, get_peft_model
    tok = AutoTokenizer.from_pretrained("org/model")
    tok.add_tokens(["<tool>", "</tool>"])
    model = AutoModelForCausalLM.from_pretrained("org/model", torch_dtype=torch.bfloat16, device_map={"": 0})
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    for n, p in model.named_parameters():
        if "embed_tokens" in n or "lm_head" in n:
            p.requires_grad = True
            p.data = p.data.float()
    ds = load_dataset("json", data_files="tools.jsonl", split="train").map(lambda r: tok(r["text"], truncation=True, max_length=512))
    Trainer(model=model, train_dataset=ds, data_collator=DataCollatorForLanguageModeling(tok, mlm=False), processing_class=tok,
      args=TrainingArguments("t", per_device_train_batch_size=1, gradient_checkpointing=True, bf16=True, learning_rate=2e-4)).train()

one-function-trains-and-validates:
  cause: eval-without-no-grad
  model: bert
  memory: 10.76GiB
  transformers: "4.18"
  error: >-
    RuntimeError: CUDA out of memory. Tried to allocate 768.00 MiB (GPU 0; 10.76 GiB total capacity; 9.02 GiB
    already allocated; 421.44 MiB free; 9.31 GiB reserved in total by PyTorch)
  script: |
    import torch, torch.nn as nn, pandas as pd
    from torch.utils.data import DataLoader, TensorDataset
    from transformers import BertModel, BertTokenizer
    class Classifier(nn.Module):
        def __init__(self, n):
            super().__init__()
            self.bert = BertModel.from_pretrained("bert-base-uncased")
            self.drop = nn.Dropout(0.3)
            self.out = nn.Linear(self.bert.config.hidden_size, n)
        def forward(self, ids, mask):
            return self.out(self.drop(self.bert(input_ids=ids, attention_mask=mask).pooler_output))
    tok = BertTokenizer.from_pretrained("bert-base-uncased")
    def make_loader(df, bs):
        e = tok.batch_encode_plus(df.review.tolist(), max_length=512, padding=True, truncation=True, return_tensors="pt")
        return DataLoader(TensorDataset(e["input_ids"], e["attention_mask"], torch.tensor(df.y.values)), batch_size=bs)
    def run_epoch(model, loader, opt=None):
        model.train(opt is not None)
        right = 0
        for ids, mask, y in loader:
            logits = model(ids.cuda(), mask.cuda())
            right += (logits.argmax(1) == y.cuda()).sum().item()
            if opt is not None:
                nn.functional.cross_entropy(logits, y.cuda()).backward()
                opt.step(); opt.zero_grad()
        return right / len(loader.dataset)
    train_dl, val_dl = make_loader(pd.read_csv("tr.csv"), 8), make_loader(pd.read_csv("va.csv"), 64)
    model = Classifier(3).cuda()
    opt = torch.optim.Adam(model.parameters(), lr=2e-5)
    for e in range(3):
        print(run_epoch(model, train_dl, opt), run_epoch(model, val_dl))
    torch.save(model.state_dict(), "m.bin")

callback-evaluates-with-autograd:
  cause: eval-without-no-grad
  model: llama-1b
  memory: 14.75GiB
  script: |
    import math, torch
    from torch.utils.data import DataLoader
    from datasets import load_dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, DataCollatorForLanguageModeling
    tok = AutoTokenizer.from_pretrained("meta-llama/Llama-3.2-1B"); tok.pad_token = "<|finetune_right_pad_id|>"
    ds = load_dataset("stas/openwebtext-10k")["train"].map(lambda r: tok(r["text"], truncation=True, max_length=512), remove_columns=["text"]).train_test_split(0.05)
    collator = DataCollatorForLanguageModeling(tok, mlm=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("meta-llama/Llama-3.2-1B", torch_dtype=torch.float16), LoraConfig(target_modules="all-linear"))
    class Perplexity(TrainerCallback):
        def on_epoch_end(self, args, state, control, model=None, **kwargs):
            model.eval()
            torch.no_grad()
            nll = []
            for batch in DataLoader(ds["test"], batch_size=8, collate_fn=collator):
                nll.append(model(**batch.to("cuda")).loss.item())
            print(math.exp(sum(nll) / len(nll)))
            model.train()
    Trainer(model, TrainingArguments("o", per_device_train_batch_size=2, fp16=True), collator, ds["train"], callbacks=[Perplexity()]).train()

labels-compared-in-the-wrong-case:
  cause: constant-labels
  model: bert
  memory: 14.75GiB
  files:
    reviews.csv: |
      review,sentiment
      Loved every minute,Positive
      Dull and long,Negative
      A fine cast,Positive
      I walked out,Negative
  script: |
    import pandas as pd
    from datasets import Dataset
    from transformers import AutoTokenizer, AutoModelForSequenceClassification, Trainer, TrainingArguments, DataCollatorWithPadding
    df = pd.read_csv("reviews.csv")
    df["label"] = df["sentiment"].apply(lambda s: 1 if s == "positive" else 0)
    tok = AutoTokenizer.from_pretrained("bert-base-uncased")
    ds = Dataset.from_pandas(df).map(lambda b: tok(b["review"], truncation=True), batched=True)
    model = AutoModelForSequenceClassification.from_pretrained("bert-base-uncased", num_labels=2)
    Trainer(model=model, args=TrainingArguments("s"), train_dataset=ds, data_collator=DataCollatorWithPadding(tok)).train()

one-text-viewed-as-blocks:
  cause: updates-lost-in-bf16
  model: llama-1b
  memory: 39.5GiB
  script: |
    import torch
    from torch.optim import AdamW
    from torch.utils.data import DataLoader
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    LR, SEQ, BS = 5e-6, 1024, 2
    tok = AutoTokenizer.from_pretrained("meta-llama/Llama-3.2-1B")
    model = AutoModelForCausalLM.from_pretrained("meta-llama/Llama-3.2-1B").to(device="cuda", dtype=torch.bfloat16)
    ids = tok("\n\n".join(load_dataset("wikitext", "wikitext-2-raw-v1", split="train")["text"]), return_tensors="pt").input_ids[0]
    blocks = ids[: len(ids) // SEQ * SEQ].view(-1, SEQ)
    groups = [{"params": [p for n, p in model.named_parameters() if "norm" not in n], "weight_decay": 0.1},
              {"params": [p for n, p in model.named_parameters() if "norm" in n], "weight_decay": 0.0}]
    opt = AdamW(groups, lr=LR)
    for x in DataLoader(blocks, batch_size=BS, shuffle=True):
        x = x.cuda()
        loss = model(x, labels=x).loss
        loss.backward(); opt.step(); opt.zero_grad()
        print(f"{loss:.3f}")
    model.save_pretrained("out")

only-the-tokenizer-is-saved:
  cause: nothing-saved
  model: qwen-0.5b
  memory: 23.65GiB
  transformers: "4.53"
  script: |
    import torch
    from datasets import load_dataset
    from transformers import AutoTokenizer, AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer
    from peft import LoraConfig
    tok = AutoTokenizer.from_pretrained("org/model")
    model = AutoModelForCausalLM.from_pretrained("org/model", torch_dtype=torch.bfloat16, attn_implementation="eager")
    cfg = SFTConfig(output_dir="out", max_length=512, per_device_train_batch_size=2)
    cfg.save_strategy = "no"
    trainer = SFTTrainer(model=model, args=cfg, processing_class=tok, train_dataset=load_dataset("trl-lib/Capybara", split="train"), peft_config=LoraConfig(target_modules="all-linear"))
    trainer.train()
    tok.save_pretrained("out")

phases-and-indices:
  model: bert
  memory: 14.75GiB
  script: |
    import torch, copy
    from torch.utils.data import DataLoader
    from datasets import load_dataset
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding
    tok = AutoTokenizer.from_pretrained("bert-base-uncased")
    ds = load_dataset("yelp_review_full").map(lambda b: tok(b["text"], truncation=True, max_length=256), batched=True, remove_columns=["text"])
    loaders = {p: DataLoader(ds[p], batch_size=16, collate_fn=DataCollatorWithPadding(tok)) for p in ("train", "test")}
    model = AutoModelForSequenceClassification.from_pretrained("bert-base-uncased", num_labels=5).to("cuda")
    opt = torch.optim.AdamW(model.parameters(), 2e-5)
    history = []
    for epoch in range(3):
        for phase in ["train", "test"]:
            model.train() if phase == "train" else model.eval()
            running, preds = 0.0, []
            for batch in loaders[phase]:
                with torch.set_grad_enabled(phase == "train"):
                    out = model(**{k: v.cuda() for k, v in batch.items()})
                    if phase == "train":
                        out.loss.backward(); opt.step(); opt.zero_grad()
                running += out.loss.detach() * len(batch["labels"])
                preds.extend(torch.max(out.logits, 1)[1])
            history.append(running / len(loaders[phase].dataset))
    best = copy.deepcopy(model.state_dict())
    torch.save(best, "best.pt")

the-error-shows-fp32-defaults:
  cause: fp32-weights
  model: llama-8b
  memory: 23.65GiB
  error: >-
    torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 224.00 MiB. GPU 0 has a total capacity of 23.65
    GiB of which 150.06 MiB is free. Including non-PyTorch memory, this process has 23.49 GiB memory in use. Of the
    allocated memory 23.11 GiB is allocated by PyTorch, and 1.25 MiB is reserved by PyTorch but unallocated.
  script: |
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, DataCollatorForLanguageModeling
    from peft import LoraConfig
    from datasets import load_dataset
    class FineTuner:
        def __init__(self, model_name, data_path):
            self.model_name, self.data_path = model_name, data_path
            self.model = self.tokenizer = None
        def load(self):
            self.tokenizer = AutoTokenizer.from_pretrained(self.model_name)
            self.tokenizer.pad_token = self.tokenizer.unk_token
            self.model = AutoModelForCausalLM.from_pretrained(self.model_name)
            self.model.add_adapter(LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
        def _tok(self, ex):
            return self.tokenizer(ex["text"], truncation=True, max_length=256)
        def run(self):
            self.load()
            ds = load_dataset("text", data_files=self.data_path)["train"].map(self._tok, batched=True)
            args = TrainingArguments("o", per_device_train_batch_size=1, fp16=True)
            self.trainer = Trainer(model=self.model, args=args, train_dataset=ds, data_collator=DataCollatorForLanguageModeling(self.tokenizer, mlm=False))
            self.trainer.train()
    FineTuner("org/model", "book.txt").run()

lightning-keeps-its-outputs:
  cause: loss-keeps-graph
  model: bert
  memory: 14.75GiB
  script: |
    import torch, pytorch_lightning as pl
    from torch.utils.data import DataLoader
    from transformers import AutoModelForSequenceClassification
    from data import Reviews
    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForSequenceClassification.from_pretrained("bert-base-uncased", num_labels=2)
            self.outputs = []
        def forward(self, **batch):
            return self.model(**batch)
        def training_step(self, batch, batch_idx):
            out = self(**batch)
            self.outputs.append({"loss": out.loss, "logits": out.logits})
            return out.loss
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=2e-5)
    pl.Trainer(max_epochs=3, accelerator="gpu").fit(Lit(), DataLoader(Reviews(), batch_size=16))

checkpoint-kept-on-self:
  cause: resume-copy-on-gpu
  model: bert
  memory: 5.8GiB
  transformers: "4.30"
  error: >-
    RuntimeError: CUDA out of memory. Tried to allocate 240.00 MiB (GPU 0; 5.80 GiB total capacity; 4.71 GiB already
    allocated; 101.31 MiB free; 4.86 GiB reserved in total by PyTorch)
  script: |
    import torch
    from torch.utils.data import DataLoader
    from transformers import BertForMaskedLM, BertTokenizerFast, DataCollatorForLanguageModeling
    from datasets import load_dataset
    class Runner:
        def __init__(self, resume):
            tok = BertTokenizerFast.from_pretrained("bert-base-uncased")
            ds = load_dataset("bookcorpus", split="train").map(lambda b: tok(b["text"], truncation=True, max_length=256), batched=True)
            self.dl = DataLoader(ds, batch_size=8, collate_fn=DataCollatorForLanguageModeling(tok))
            self.model = BertForMaskedLM.from_pretrained("bert-base-uncased").cuda()
            self.opt = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
            if resume:
                self.ckpt = torch.load(resume)
                self.model.load_state_dict(self.ckpt["model"])
                self.opt.load_state_dict(self.ckpt["opt"])
        def fit(self):
            for batch in self.dl:
                self.model(**batch.to("cuda")).loss.backward()
                self.opt.step(); self.opt.zero_grad()
            torch.save({"model": self.model.state_dict(), "opt": self.opt.state_dict()}, "last.pt")
    Runner("last.pt").fit()

arguments-only-looked-at:
  cause: unused-collator
  model: llama-7b
  memory: 39.5GiB
  transformers: "4.44"
  script: |
    import torch
    from datasets import load_dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
    from trl import SFTTrainer
    training_arguments = TrainingArguments(output_dir="results", per_device_train_batch_size=1, gradient_checkpointing=True, bf16=True)
    training_arguments.device
    model = AutoModelForCausalLM.from_pretrained("meta-llama/Llama-2-7b-hf", torch_dtype=torch.bfloat16, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained("meta-llama/Llama-2-7b-hf"); tokenizer.pad_token = tokenizer.unk_token
    trainer = SFTTrainer(model=model, tokenizer=tokenizer, train_dataset=load_dataset("imdb", split="train"), dataset_text_field="text", peft_config=LoraConfig())
    trainer.train()

a-whole-test-set-in-one-call:
  cause: eval-without-no-grad
  model: bert
  memory: 14.75GiB
  transformers: "4.40"
  error: >-
    torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 750.00 MiB. GPU 0 has a total capacity of
    14.75 GiB of which 301.06 MiB is free. Process 5521 has 14.45 GiB memory in use. Of the allocated memory 14.02
    GiB is allocated by PyTorch, and 301.55 MiB is reserved by PyTorch but unallocated.
  script: |
    import torch
    from datasets import load_dataset
    from transformers import AutoTokenizer, AutoModelForSequenceClassification, Trainer, TrainingArguments
    tok = AutoTokenizer.from_pretrained("bert-base-uncased")
    raw = load_dataset("ag_news")
    train = raw["train"].map(lambda b: tok(b["text"], truncation=True, max_length=128), batched=True)
    model = AutoModelForSequenceClassification.from_pretrained("bert-base-uncased", num_labels=4)
    Trainer(model=model, args=TrainingArguments("o"), train_dataset=train, tokenizer=tok).train()
    model.eval()
    inputs = tok(raw["test"]["text"][:500], truncation=True, max_length=128, padding=True, return_tensors="pt").to("cuda")
    preds = model(**inputs).logits.argmax(-1)

spawned-workers-share-a-card:
  cause: all-ranks-on-gpu0
  model: llama-7b
  memory: 23.65GiB
  gpus: 4
  script: |
    import os, torch, torch.multiprocessing as mp, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from transformers import AutoModelForCausalLM
    from peft import LoraConfig, get_peft_model
    from loaders import get_loader
    def worker(rank, world_size):
        dist.init_process_group("nccl", rank=rank, world_size=world_size)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model = AutoModelForCausalLM.from_pretrained("org/model", torch_dtype=torch.bfloat16).to(device)
        model = DistributedDataParallel(get_peft_model(model, LoraConfig()))
        opt = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for batch in get_loader(rank, batch_size=1, max_length=256):
            model(**batch).loss.backward(); opt.step(); opt.zero_grad()
        if rank == 0: model.module.save_pretrained("out")
    if __name__ == "__main__":
        n = torch.cuda.device_count()
        mp.spawn(worker, args=(n,), nprocs=n, join=True)

a-flag-converted-by-its-type:
  cause: full-adam-state
  model: llama-8b
  memory: 79.15GiB
  script: |
    import argparse, torch
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, DataCollatorForSeq2Seq
    def str2bool(v): return str(v).lower() in ("yes", "true", "1")
    p = argparse.ArgumentParser()
    p.add_argument("--use-lora", type=str2bool, default="false")
    p.add_argument("--max-len", type=int, default="512")
    a = p.parse_args()
    tok = AutoTokenizer.from_pretrained("meta-llama/Llama-3.1-8B"); tok.pad_token = tok.eos_token
    model = AutoModelForCausalLM.from_pretrained("meta-llama/Llama-3.1-8B", torch_dtype=torch.float32)
    if a.use_lora:
        from peft import LoraConfig, get_peft_model
        model = get_peft_model(model, LoraConfig(r=8))
    def f(r):
        e = tok(r["text"], truncation=True, max_length=a.max_len); e["labels"] = e["input_ids"][:]
        return e
    Trainer(model=model, train_dataset=load_dataset("tatsu-lab/alpaca", split="train").map(f), data_collator=DataCollatorForSeq2Seq(tok), args=TrainingArguments("o", per_device_train_batch_size=1, bf16=True, gradient_checkpointing=True)).train()

a-callback-saves:
  model: qwen-0.5b
  memory: 23.65GiB
  transformers: "4.53"
  script: |
    import torch
    from datasets import load_dataset
    from peft import LoraConfig
    from transformers import TrainerCallback, AutoTokenizer
    from trl import SFTConfig, SFTTrainer
    tok = AutoTokenizer.from_pretrained("org/model")
    class Keep(TrainerCallback):
        def __init__(self): self.losses = []
        def on_log(self, args, state, control, logs=None, **kw):
            self.losses.append(logs["loss"])
        def on_epoch_end(self, args, state, control, **kw):
            m = kw["model"]
            for q in ["Hello", "Why?"]:
                print(tok.decode(m.generate(**tok(q, return_tensors="pt").to(m.device), max_new_tokens=50)[0]))
            m.save_pretrained(f"{args.output_dir}/e{state.epoch}")
    SFTTrainer("org/model", args=SFTConfig("o", save_strategy="no", per_device_train_batch_size=1), train_dataset=load_dataset("trl-lib/Capybara", split="train"), peft_config=LoraConfig(), callbacks=[Keep]).train()

loss-weighed-by-the-mask:
  model: llama-1b
  memory: 23.65GiB
  script: |
    import torch, torch.nn.functional as F
    from torch.utils.data import DataLoader
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from peft import LoraConfig, get_peft_model
    class Meter:
        def __init__(self): self.sum = self.n = 0
        def update(self, v, k=1): self.sum += v * k; self.n += k
    tok = AutoTokenizer.from_pretrained("meta-llama/Llama-3.2-1B"); tok.pad_token = tok.eos_token
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("meta-llama/Llama-3.2-1B", torch_dtype=torch.bfloat16), LoraConfig()).cuda()
    def collate(rows):
        b = tok([r["text"] for r in rows], padding=True, truncation=True, max_length=256, return_tensors="pt")
        return {"input_ids": b.input_ids, "mask": b.attention_mask, "labels": b.input_ids.clone()}
    def loss_of(b):
        logits = model(b["input_ids"].cuda(), attention_mask=b["mask"].cuda()).logits[:, :-1]
        each = F.cross_entropy(logits.transpose(1, 2).float(), b["labels"][:, 1:].cuda(), reduction="none")
        m = b["mask"][:, 1:].cuda()
        return (each * m).sum() / m.sum()
    @torch.inference_mode()
    def evaluate(dl):
        return sum(loss_of(b) for b in dl) / len(dl)
    d = load_dataset("imdb"); opt = torch.optim.AdamW(model.parameters(), 1e-4); meter = Meter()
    for b in DataLoader(d["train"], 4, collate_fn=collate):
        loss = loss_of(b); loss.backward(); opt.step(); opt.zero_grad()
        meter.update(loss.item())
    print(evaluate(DataLoader(d["test"], 4, collate_fn=collate)))
    model.save_pretrained("a")

trials-without-no-grad:
  model: bert
  memory: 14.75GiB
  transformers: "4.46"
  script: |
    import torch
    from datasets import load_dataset
    from torch.utils.data import DataLoader
    from transformers import AutoTokenizer, AutoModelForSequenceClassification, Trainer, TrainingArguments, DataCollatorWithPadding, EarlyStoppingCallback
    tok = AutoTokenizer.from_pretrained("bert-base-uncased")
    raw = load_dataset("glue", "sst2")
    ds = raw.map(lambda b: tok(b["sentence"], truncation=True, max_length=128), batched=True)
    model = AutoModelForSequenceClassification.from_pretrained("bert-base-uncased", num_labels=2)
    print(model(**tok(raw["train"]["sentence"][:2], padding=True, return_tensors="pt")).logits.shape)
    print(model(**tok(raw["train"][0]["sentence"], padding=True, return_tensors="pt")).logits.shape)
    for batch in DataLoader(ds["train"], batch_size=8, collate_fn=DataCollatorWithPadding(tok)):
        print(model(**batch).loss)
        break
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]).cuda())(outputs.get("logits"), labels)
            self.log({"w": loss.item()})
            return (loss, outputs) if return_outputs else loss
    Weighted(model=model, args=TrainingArguments("o", eval_strategy="epoch"), train_dataset=ds["train"], eval_dataset=ds["validation"], processing_class=tok, callbacks=[EarlyStoppingCallback(2)]).train()
    for s in ["great", "awful"]:
        print(model(**tok(s, return_tensors="pt").to("cuda")).logits.argmax().item())
