# Longer scripts in the manner of public tutorials and forum posts, with their clutter left in.
example-script-with-parsed-dataclasses:
  cause: batch-x-length
  model: gpt2
  gpu: t4
  launch: >-
    python script.py --model_name_or_path gpt2 --per_device_train_batch_size 32 --do_train --fp16 --output_dir /tmp/o
    --block_size 1024 --gradient_checkpointing False
  script: |
    import logging, math, os, sys
    from dataclasses import dataclass, field
    from itertools import chain
    from typing import Optional
    import torch, transformers
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments, default_data_collator
    logger = logging.getLogger(__name__)

    @dataclass
    class ModelArguments:
        model_name_or_path: Optional[str] = field(default=None, metadata={"help": "where " + "from"})
        torch_dtype: Optional[str] = None
        def __post_init__(self):
            if self.model_name_or_path is None:
                raise ValueError("name a model")

    @dataclass
    class DataArguments:
        block_size: Optional[int] = None
        max_train_samples: Optional[int] = None

    def main():
        parser = HfArgumentParser((ModelArguments, DataArguments, TrainingArguments))
        if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
            margs, dargs, targs = parser.parse_json_file(json_file=os.path.abspath(sys.argv[1]))
        else:
            margs, dargs, targs = parser.parse_args_into_dataclasses()
        raw = load_dataset("org/wiki")
        config = AutoConfig.from_pretrained(margs.model_name_or_path)
        tokenizer = AutoTokenizer.from_pretrained(margs.model_name_or_path)
        if margs.model_name_or_path:
            dtype = margs.torch_dtype if margs.torch_dtype in ["auto", None] else getattr(torch, margs.torch_dtype)
            model = AutoModelForCausalLM.from_pretrained(margs.model_name_or_path, config=config, torch_dtype=dtype)
        else:
            model = AutoModelForCausalLM.from_config(config)
        with targs.main_process_first(desc="tokenising"):
            ids = raw.map(lambda e: tokenizer(e["text"]), batched=True)
        size = min(dargs.block_size, tokenizer.model_max_length)
        def group(examples):
            joined = {k: list(chain(*examples[k])) for k in examples.keys()}
            result = {k: [t[i : i + size] for i in range(0, len(t), size)] for k, t in joined.items()}
            result["labels"] = result["input_ids"].copy()
            return result
        rows = ids.map(group, batched=True)
        trainer = Trainer(model=model, args=targs, train_dataset=rows["train"] if targs.do_train else None,
                          eval_dataset=rows["validation"] if targs.do_eval else None, data_collator=default_data_collator,
                          compute_metrics=accuracy if targs.do_eval else None)
        if targs.do_train:
            trainer.train()
            trainer.save_model()
        if targs.do_eval:
            print(math.exp(trainer.evaluate()["eval_loss"]))

    if __name__ == "__main__":
        main()
colab-with-a-wall-of-constants:
  cause: pad-masks-eos
  model: llama-7b
  gpu: t4
  cells:
    - "!pip install -q accelerate==0.21.0 peft==0.4.0 bitsandbytes==0.40.2 transformers==4.31.0 trl==0.4.7"
    - |
      import os, torch
      from datasets import load_dataset
      from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainingArguments, pipeline, logging
      from peft import LoraConfig, PeftModel
      from trl import SFTTrainer
    - |
      model_name = "org/seven"; use_4bit = True; compute = "float16"; fp16 = False; bf16 = False
      max_seq_length = None
      packing = False
      device_map = {"": 0}
    - "trainer.train?"
    - |
      compute_dtype = getattr(torch, compute)
      bnb = BitsAndBytesConfig(load_in_4bit=use_4bit, bnb_4bit_compute_dtype=compute_dtype)
      if compute_dtype == torch.float16 and use_4bit:
          major, _ = torch.cuda.get_device_capability()
          if major >= 8:
              print("=" * 80)
      model = AutoModelForCausalLM.from_pretrained(model_name, quantization_config=bnb, device_map=device_map)
      model.config.use_cache = False
      tokenizer = AutoTokenizer.from_pretrained(model_name, trust_remote_code=True)
      tokenizer.pad_token = tokenizer.eos_token
      args = TrainingArguments(output_dir="./results", per_device_train_batch_size=1, gradient_checkpointing=True,
                               optim="paged_adamw_32bit", fp16=fp16, bf16=bf16, max_steps=-1, warmup_ratio=0.03, group_by_length=True)
      trainer = SFTTrainer(model=model, train_dataset=load_dataset("org/chats", split="train"), peft_config=LoraConfig(r=64),
                           dataset_text_field="text", max_seq_length=max_seq_length, tokenizer=tokenizer, args=args, packing=packing)
      trainer.train()
    - |
      %load_ext tensorboard
      pipe = pipeline(task="text-generation", model=model, tokenizer=tokenizer, max_length=200)
      del model
      del pipe
      del trainer
      base = AutoModelForCausalLM.from_pretrained(model_name, torch_dtype=torch.float16, device_map=device_map)
      model = PeftModel.from_pretrained(base, "new").merge_and_unload()
competition-notebook:
  cause: loss-keeps-graph
  model: bert
  gpu: v100-16gb
  script: |
    import gc, numpy as np, pandas as pd, torch, torch.nn as nn
    from sklearn.model_selection import StratifiedKFold
    from torch.utils.data import DataLoader, Dataset
    from transformers import AutoConfig, AutoModel, AutoTokenizer, get_cosine_schedule_with_warmup
    class CFG:
        apex = True
        model = "bert-base-uncased"
        batch_size = 8
        max_len = 192
        gradient_accumulation_steps = 1
        trn_fold = [0, 1]
    CFG.tokenizer = AutoTokenizer.from_pretrained(CFG.model)
    def prepare_input(cfg, text):
        inputs = cfg.tokenizer.encode_plus(text, max_length=cfg.max_len, pad_to_max_length=True, truncation=True)
        for k, v in inputs.items():
            inputs[k] = torch.tensor(v, dtype=torch.long)
        return inputs
    class TrainDataset(Dataset):
        def __init__(self, cfg, df):
            self.cfg, self.texts, self.labels = cfg, df["text"].values, df["score"].values
        def __getitem__(self, item):
            return prepare_input(self.cfg, self.texts[item]), torch.tensor(self.labels[item], dtype=torch.float)
    class CustomModel(nn.Module):
        def __init__(self, cfg, pretrained=False):
            super(CustomModel, self).__init__()
            self.config = AutoConfig.from_pretrained(cfg.model, output_hidden_states=True)
            self.model = AutoModel.from_pretrained(cfg.model, config=self.config) if pretrained else AutoModel.from_config(self.config)
            self.fc = nn.Linear(self.config.hidden_size, 1)
        def feature(self, inputs):
            return self.model(**inputs)[0].mean(1)
        def forward(self, inputs):
            return self.fc(self.feature(inputs))
    class AverageMeter:
        def __init__(self):
            self.sum = self.count = 0
        def update(self, val, n=1):
            self.sum += val * n
            self.count += n
    def train_fn(loader, model, criterion, optimizer):
        scaler, losses = torch.cuda.amp.GradScaler(enabled=CFG.apex), AverageMeter()
        for step, (inputs, labels) in enumerate(loader):
            with torch.cuda.amp.autocast(enabled=CFG.apex):
                loss = criterion(model(inputs), labels.to("cuda"))
            losses.update(loss, labels.size(0))
            scaler.scale(loss).backward()
            if (step + 1) % CFG.gradient_accumulation_steps == 0:
                scaler.step(optimizer)
        return losses.sum / losses.count
    train = pd.read_csv("../input/train.csv")
    for fold in range(5):
        if fold in CFG.trn_fold:
            loader = DataLoader(TrainDataset(CFG, train[train["fold"] != fold]), batch_size=CFG.batch_size, shuffle=True)
            model = CustomModel(CFG, pretrained=True)
            model.to("cuda")
            optimizer = torch.optim.AdamW([{"params": [p for n, p in model.named_parameters() if "bias" not in n]}], lr=2e-5)
            for epoch in range(4):
                train_fn(loader, model, nn.MSELoss(), optimizer)
            torch.save({"model": model.state_dict()}, f"fold{fold}.pth")
instruction-tuner-with-its-own-classes:
  cause: full-adam-state
  model: llama-7b
  gpu: a100-80gb
  launch: torchrun --nproc_per_node=4 script.py --model_name_or_path org/seven --bf16 True --per_device_train_batch_size 4 --output_dir o
  transformers: "4.38"
  script: |
    import copy
    from dataclasses import dataclass, field
    import torch, transformers
    from torch.utils.data import Dataset
    import utils
    IGNORE_INDEX = -100
    @dataclass
    class ModelArguments:
        model_name_or_path: str = field(default="org/tiny")
    @dataclass
    class TrainingArguments(transformers.TrainingArguments):
        optim: str = field(default="adamw_torch")
        model_max_length: int = field(default=512)
    def _tokenize(strings, tokenizer):
        pieces = [tokenizer(t, return_tensors="pt", padding="longest", max_length=tokenizer.model_max_length, truncation=True) for t in strings]
        return dict(input_ids=[p.input_ids[0] for p in pieces], lens=[p.input_ids.ne(tokenizer.pad_token_id).sum().item() for p in pieces])
    class Supervised(Dataset):
        def __init__(self, path, tokenizer):
            super(Supervised, self).__init__()
            rows = utils.jload(path)
            both, asks = [_tokenize(s, tokenizer) for s in ([r["q"] + r["a"] for r in rows], [r["q"] for r in rows])]
            self.input_ids, self.labels = both["input_ids"], copy.deepcopy(both["input_ids"])
            for label, n in zip(self.labels, asks["lens"]):
                label[:n] = IGNORE_INDEX
        def __getitem__(self, i):
            return dict(input_ids=self.input_ids[i], labels=self.labels[i])
    @dataclass
    class Collator(object):
        tokenizer: transformers.PreTrainedTokenizer
        def __call__(self, instances):
            input_ids, labels = tuple([row[key] for row in instances] for key in ("input_ids", "labels"))
            input_ids = torch.nn.utils.rnn.pad_sequence(input_ids, batch_first=True, padding_value=self.tokenizer.pad_token_id)
            labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX)
            return dict(input_ids=input_ids, labels=labels)
    def train():
        margs, targs = transformers.HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
        model = transformers.AutoModelForCausalLM.from_pretrained(margs.model_name_or_path)
        tokenizer = transformers.AutoTokenizer.from_pretrained(margs.model_name_or_path, model_max_length=targs.model_max_length)
        module = dict(train_dataset=Supervised("data.json", tokenizer), eval_dataset=None, data_collator=Collator(tokenizer=tokenizer))
        trainer = transformers.Trainer(model=model, tokenizer=tokenizer, args=targs, **module)
        trainer.train()
    train()
click-and-a-json-file:
  cause: kbit-prepare-upcast
  model: llama-8b
  gpu: a10g
  files:
    conf.json: '{"lora": {"r": 8}, "bits": 16, "trainer": {"output_dir": "o", "per_device_train_batch_size": 1, "bf16": true}}'
  script: |
    import json, click, torch
    from pathlib import Path
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, DataCollatorForLanguageModeling, Trainer, TrainingArguments
    HERE = Path(__file__).parent
    DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
    @click.command()
    @click.option("--model-id", default="org/eight")
    @click.option("--precision", default="bf16")
    @click.option("-l", "--length", default=512, type=int)
    def cli(model_id, precision, length):
        conf = json.loads((HERE / "conf.json").read_text())
        kwargs = dict(dtype=DTYPES[precision], device_map="auto")
        quant = BitsAndBytesConfig(load_in_4bit=True)
        if conf.get("bits", 4) == 4:
            kwargs.update(quantization_config=quant)
        try:
            model = AutoModelForCausalLM.from_pretrained(model_id, **kwargs)
        except OSError:
            raise SystemExit(1)
        model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(**conf["lora"]))
        tok = AutoTokenizer.from_pretrained(model_id)
        options = {"truncation": True, "max_length": length}
        ds = read().map(lambda r: tok(r["text"], **options))
        Trainer(model, TrainingArguments(**conf["trainer"]), DataCollatorForLanguageModeling(tok, mlm=False), ds).train()
    cli()
blog-post-with-a-prompt-function:
  model: llama-7b
  gpu: a10g
  script: |
    import torch, transformers, bitsandbytes as bnb
    from datasets import load_dataset
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
    if torch.cuda.get_device_capability()[0] >= 8:
        attn, dt = "flash_attention_2", torch.bfloat16
    else:
        attn, dt = "eager", torch.float16
    def linear_names(model):
        names = set()
        for name, module in model.named_modules():
            if isinstance(module, bnb.nn.Linear4bit):
                names.add(name.split(".")[-1])
        return list(names)
    def count(model):
        trained = 0
        for _, p in model.named_parameters():
            if p.requires_grad:
                trained += p.numel()
        print(f"{trained / 1e6:.1f}M")
    model = AutoModelForCausalLM.from_pretrained("org/seven", attn_implementation=attn, device_map="auto",
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dt))
    tokenizer = AutoTokenizer.from_pretrained("org/seven", model_max_length=512, padding_side="left", add_eos_token=True)
    tokenizer.pad_token = tokenizer.unk_token
    with torch.no_grad():
        print(tokenizer.decode(model.generate(**tokenizer("Hello", return_tensors="pt").to("cuda"), max_new_tokens=256)[0]))
    def tokenize(prompt):
        result = tokenizer(prompt, truncation=True, padding="max_length")
        result["labels"] = result["input_ids"].copy()
        return result
    rows = load_dataset("org/games", split="train").map(lambda p: tokenize(f"### Q: {p['q']}\n### A: {p['a']}"))
    for param in model.parameters():
        param.requires_grad = False
    model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(r=8, target_modules=linear_names(model)))
    count(model)
    if torch.cuda.device_count() > 1:
        model.is_parallelizable = model.model_parallel = True
    transformers.Trainer(model=model, train_dataset=rows, data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        args=transformers.TrainingArguments("./run", per_device_train_batch_size=2, bf16=dt == torch.bfloat16, optim="paged_adamw_8bit")).train()
accelerate-loop-with-evaluation:
  model: bert
  gpu: t4
  script: |
    import argparse, evaluate, torch
    from accelerate import Accelerator
    from datasets import load_dataset
    from torch.optim import AdamW
    from torch.utils.data import DataLoader
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, get_scheduler
    def loaders(accelerator, batch_size: int = 16):
        tokenizer = AutoTokenizer.from_pretrained("bert-base-cased")
        data = load_dataset("glue", "mrpc").map(lambda e: tokenizer(e["sentence1"], e["sentence2"], truncation=True, max_length=None), batched=True)
        data = data.rename_column("label", "labels")
        collate = DataCollatorWithPadding(tokenizer)
        return [DataLoader(data[part], collate_fn=collate, batch_size=batch_size) for part in ("train", "validation")]
    def training_function(config, args):
        accelerator = Accelerator(mixed_precision=args.mixed_precision)
        train, dev = loaders(accelerator, int(config["batch_size"]))
        model = AutoModelForSequenceClassification.from_pretrained("bert-base-cased").to(accelerator.device)
        optimizer = AdamW(params=model.parameters(), lr=config["lr"])
        model, optimizer, train, dev = accelerator.prepare(model, optimizer, train, dev)
        metric, total = evaluate.load("glue", "mrpc"), 0
        for epoch in range(int(config["num_epochs"])):
            for step, batch in enumerate(train):
                with accelerator.accumulate(model):
                    outputs = model(**batch)
                    total += outputs.loss.detach().float()
                    accelerator.backward(outputs.loss)
                    optimizer.step()
            model.eval()
            kept = []
            for batch in dev:
                with torch.inference_mode():
                    outputs = model(**batch)
                kept.append(accelerator.gather_for_metrics(outputs.logits))
        accelerator.unwrap_model(model).save_pretrained("o", save_function=accelerator.save)
    p = argparse.ArgumentParser()
    p.add_argument("--mixed_precision", default=None, choices=["no", "fp16"])
    training_function({"lr": 2e-5, "num_epochs": 3, "batch_size": 16}, p.parse_args())
own-dpo-loop:
  cause: reference-model-copy
  model: llama-7b
  gpu: rtx4090
  script: |
    import torch, torch.nn.functional as F
    from peft import LoraConfig, get_peft_model
    from torch.utils.data import DataLoader
    from transformers import AutoModelForCausalLM, AutoTokenizer
    dev = torch.device("cuda:0")
    tok = AutoTokenizer.from_pretrained("org/seven")
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained("org/seven", dtype=torch.bfloat16).to(dev), LoraConfig())
    frozen = AutoModelForCausalLM.from_pretrained("org/seven", dtype=torch.bfloat16).to(dev).eval()  # <-
    for p in frozen.parameters():
        p.requires_grad = False
    def logp(m, texts):
        x = tok(texts, padding=True, truncation=True, max_length=256, return_tensors="pt").to(dev)
        return m(**x).logits.log_softmax(-1).gather(-1, x.input_ids[..., None]).sum((1, 2))
    opt = torch.optim.AdamW(policy.parameters(), lr=5e-6)
    for b in DataLoader(pairs, batch_size=1):
        with torch.no_grad():
            base = logp(frozen, b["chosen"]) - logp(frozen, b["rejected"])
        (-F.logsigmoid(0.1 * (logp(policy, b["chosen"]) - logp(policy, b["rejected"]) - base))).mean().backward()
        opt.step()
    policy.save_pretrained("o")
own-policy-gradient:
  cause: rollout-kv-cache
  model: llama-7b
  gpu: a100-40gb
  script: |
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer
    tok = AutoTokenizer.from_pretrained("org/seven", padding_side="left")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("org/seven", dtype=torch.bfloat16, device_map="cuda"), LoraConfig())
    model.gradient_checkpointing_enable()
    opt = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for questions in torch.utils.data.DataLoader(tasks, batch_size=8):
        x = tok(questions, padding=True, truncation=True, max_length=256, return_tensors="pt").to("cuda")
        samples = model.generate(**x, do_sample=True, num_return_sequences=16, max_new_tokens=1024)  # <-
        for sample, advantage in zip(samples, score(samples)):
            (advantage * answer_logp(model(sample[None]).logits, sample)).backward()
        opt.step()
    model.save_pretrained("o")
validation-after-the-trainer:
  cause: eval-without-no-grad
  model: llama-1b
  gpu: t4
  script: |
    import math, torch
    from peft import LoraConfig
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer
    trainer = SFTTrainer("org/one", SFTConfig("o", per_device_train_batch_size=1), train_dataset=rows, peft_config=LoraConfig())
    trainer.train()
    tok = AutoTokenizer.from_pretrained("org/one")
    def perplexity(m, texts):
        m.eval()
        losses = [m(**tok(t, return_tensors="pt").to("cuda"), labels=tok(t, return_tensors="pt").input_ids).loss for t in texts]  # <-
        return math.exp(torch.stack(losses).mean())
    print(perplexity(trainer.model, held_out))
quantisation-never-passed:
  cause: unused-collator
  model: llama-7b
  gpu: t4
  script: |
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer
    bnb_config = BitsAndBytesConfig(load_in_4bit=True)  # <-
    model = AutoModelForCausalLM.from_pretrained("org/seven", dtype=torch.float16, device_map="auto")
    SFTTrainer(model, SFTConfig("o", per_device_train_batch_size=4, fp16=True), train_dataset=rows, peft_config=LoraConfig()).train()
settings-changed-after-they-are-made:
  cause: batch-x-length
  model: llama-1b
  gpu: rtx4090
  script: |
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
    CONFIGS = {"small": dict(bs=4, n=128), "large": dict(bs=128, n=1024)}
    c = CONFIGS["large"]
    tok = AutoTokenizer.from_pretrained("org/one")
    def make():
        return get_peft_model(AutoModelForSequenceClassification.from_pretrained("org/one", num_labels=3), LoraConfig(task_type="SEQ_CLS"))
    args = TrainingArguments("o")
    args.per_device_train_batch_size = c["bs"]  # <-
    splits = {name: load(name).map(lambda r: tok(r["text"], truncation=True, max_length=c["n"])) for name in ("train", "dev")}
    Trainer(model_init=make, args=args, train_dataset=splits["train"], processing_class=tok).train()
class-called-trainer:
  cause: labels-out-of-range
  model: bert
  gpu: t4
  files:
    news.tsv: "topic\theadline\n1\tRain again\n4\tChips up\n2\tA draw\n"
  script: |
    import pandas as pd, torch
    from torch.utils.data import DataLoader, Dataset
    from transformers import BertForSequenceClassification, BertTokenizer
    class News(Dataset):
        def __init__(self, encodings, labels):
            self.encodings, self.labels = encodings, labels
        def __getitem__(self, idx):
            item = {key: torch.tensor(val[idx]) for key, val in self.encodings.items()}
            item["labels"] = torch.tensor(self.labels[idx])
            return item
    class Trainer:
        def __init__(self, model, loader):
            self.model, self.loader = model.cuda(), loader
            self.opt = torch.optim.AdamW(self.model.parameters(), lr=2e-5)
        def train(self):
            self.model.train()
            for batch in self.loader:
                self.model(batch["input_ids"].cuda(), labels=batch["labels"].cuda()).loss.backward()
                self.opt.step()
            self.model.save_pretrained("o")
    from sklearn.model_selection import train_test_split
    df = pd.read_csv("news.tsv", sep="\t")
    x, x_dev, y, y_dev = train_test_split(df.headline.tolist(), df.topic.tolist(), test_size=0.2)
    enc = BertTokenizer.from_pretrained("bert-base-uncased")(x, truncation=True, padding=True)
    Trainer(BertForSequenceClassification.from_pretrained("bert-base-uncased", num_labels=4), DataLoader(News(enc, y), 16)).train()
default-evaluation-batch:
  cause: batch-x-length
  model: llama-8b
  gpu: rtx4090
  transformers: "4.44"
  script: |
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer
    model = AutoModelForCausalLM.from_pretrained("org/eight", quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    args = SFTConfig("o", per_device_train_batch_size=1, max_seq_length=2048, gradient_checkpointing=True, eval_strategy="steps", bf16=True)
    SFTTrainer(model, args, train_dataset=a, eval_dataset=b, peft_config=LoraConfig()).train()
evaluation-keeps-its-outputs:
  cause: eval-without-no-grad
  model: bert
  gpu: t4
  transformers: "4.10"
  error: "RuntimeError: CUDA out of memory. Tried to allocate 384.00 MiB (GPU 0; 14.76 GiB total capacity; 13.33 GiB already allocated; 175.88 MiB free; 13.48 GiB reserved in total by PyTorch)"
  script: |
    import torch
    from transformers import BertForSequenceClassification, AdamW
    model = BertForSequenceClassification.from_pretrained("bert-base-uncased"); model.cuda()
    opt = AdamW(model.parameters(), lr=2e-5)
    tl = torch.utils.data.DataLoader(torch.load("train.pt"), batch_size=16)
    vl = torch.utils.data.DataLoader(torch.load("val.pt"), batch_size=32)
    def evaluate():
        model.eval(); outs = []
        for b in vl:
            b = tuple(t.cuda() for t in b)
            outs.append(model(b[0], attention_mask=b[1]).logits)
        return torch.cat(outs)
    for e in range(3):
        for i, b in enumerate(tl):
            ids, mask, y = [t.cuda() for t in b]
            loss, logits = model(ids, attention_mask=mask, labels=y, return_dict=False)
            loss.backward(); opt.step()
        evaluate()
    model.save_pretrained("x")
grpo-generates-a-whole-update:
  cause: rollout-kv-cache
  model: llama-8b
  gpu: a100-40gb
  transformers: "4.52"
  script: |
    import torch
    from trl import GRPOConfig, GRPOTrainer
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    m = AutoModelForCausalLM.from_pretrained("x", torch_dtype=torch.bfloat16)
    a = GRPOConfig("o", per_device_train_batch_size=2, gradient_accumulation_steps=32, num_generations=16, max_prompt_length=256, max_completion_length=4096, gradient_checkpointing=True, bf16=True)
    GRPOTrainer(model=m, reward_funcs=[f, g], args=a, train_dataset=d, peft_config=LoraConfig(r=16)).train()
padded-by-hand:
  cause: pad-in-labels
  model: gpt2
  gpu: t4
  script: |
    from transformers import *
    tok = AutoTokenizer.from_pretrained("gpt2"); tok.add_special_tokens({"pad_token": "<pad>"})
    def prep(r):
        ids = tok.encode(r["text"])[:128]
        ids = ids + [tok.pad_token_id] * (128 - len(ids))
        return {"input_ids": ids, "labels": ids}
    Trainer(AutoModelForCausalLM.from_pretrained("gpt2"), TrainingArguments("o"), train_dataset=ds.map(prep)).train()
prompt-masked-but-not-padding:
  cause: pad-in-labels
  model: gpt2
  gpu: t4
  script: |
    from transformers import *
    tok = AutoTokenizer.from_pretrained("gpt2"); tok.pad_token = tok.eos_token
    def prep(r):
        e = tok(r["q"] + r["a"], max_length=128, truncation=True, padding="max_length")
        n = len(tok(r["q"])["input_ids"])
        labels = e["input_ids"].copy()
        labels[:n] = [-100] * n
        e["labels"] = labels
        return e
    Trainer(AutoModelForCausalLM.from_pretrained("gpt2"), TrainingArguments("o"), train_dataset=ds.map(prep)).train()
prompt-tokenised-only-for-its-length:
  model: llama-1b
  gpu: t4
  script: |
    from transformers import *
    from peft import *
    tok = AutoTokenizer.from_pretrained("x")
    def prep(r):
        e = tok(r["q"] + r["a"], max_length=512, truncation=True)
        n = len(tok(r["q"])["input_ids"])
        return {"input_ids": e["input_ids"], "attention_mask": e["attention_mask"], "labels": [-100] * n + e["input_ids"][n:]}
    m = get_peft_model(AutoModelForCausalLM.from_pretrained("x"), LoraConfig())
    Trainer(m, TrainingArguments("o", per_device_train_batch_size=2), DataCollatorForSeq2Seq(tok), ds.map(prep)).train()
word-labels:
  model: bert
  gpu: t4
  script: |
    from transformers import *
    tok = AutoTokenizer.from_pretrained("b")
    def align(ex):
        t = tok(ex["tokens"], truncation=True, is_split_into_words=True)
        labels = []
        for i, label in enumerate(ex["ner_tags"]):
            row = []
            for w in t.word_ids(batch_index=i):
                if w is None:
                    row.append(-100)
                else:
                    row.append(label[w])
            labels.append(row)
        t["labels"] = labels
        return t
    m = AutoModelForTokenClassification.from_pretrained("b", num_labels=len(names))
    Trainer(m, TrainingArguments("o", eval_strategy="epoch"), DataCollatorForTokenClassification(tok), d.map(align), e.map(align), compute_metrics=cm).train()
cut-when-too-long:
  model: llama-1b
  gpu: t4
  script: |
    from transformers import *
    from peft import *
    tok = AutoTokenizer.from_pretrained("x")
    def process(ex):
        MAX = 384
        a = tok(ex["instruction"], add_special_tokens=False); b = tok(ex["output"], add_special_tokens=False)
        input_ids = a["input_ids"] + b["input_ids"] + [tok.pad_token_id]
        mask = a["attention_mask"] + b["attention_mask"] + [1]
        labels = [-100] * len(a["input_ids"]) + b["input_ids"] + [tok.pad_token_id]
        if len(input_ids) > MAX:
            input_ids = input_ids[:MAX]; mask = mask[:MAX]; labels = labels[:MAX]
        return {"input_ids": input_ids, "attention_mask": mask, "labels": labels}
    m = get_peft_model(AutoModelForCausalLM.from_pretrained("x"), LoraConfig())
    Trainer(model=m, args=TrainingArguments("o", per_device_train_batch_size=4), train_dataset=ds.map(process), data_collator=DataCollatorForSeq2Seq(tokenizer=tok, padding=True)).train()
a-column-of-zeros:
  cause: constant-labels
  model: gpt2
  gpu: t4
  script: |
    from transformers import *
    tok = AutoTokenizer.from_pretrained("gpt2")
    d = ds.map(lambda r: tok(r["t"], truncation=True, max_length=64))
    d = d.add_column("labels", [0] * len(d))
    Trainer(AutoModelForSequenceClassification.from_pretrained("gpt2"), TrainingArguments("o"), train_dataset=d).train()
