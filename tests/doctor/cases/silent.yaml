# One case or more for each fault that is not about the card's memory. All of them fit.
old-sft-hides-the-end-token:
  cause: pad-masks-eos
  model: qwen-0.5b
  gpu: a100-80gb
  script: |
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
    from trl import SFTTrainer
    tokenizer = AutoTokenizer.from_pretrained("org/half")
    tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token})  # <-
    SFTTrainer(AutoModelForCausalLM.from_pretrained("org/half"), TrainingArguments("o"), train_dataset=rows,
               tokenizer=tokenizer, dataset_text_field="text", max_seq_length=256).train()
masked-by-id:
  cause: pad-masks-eos
  model: gpt2
  gpu: t4
  script: |
    import torch
    from torch.utils.data import DataLoader
    from transformers import AutoModelForCausalLM, AutoTokenizer
    tok = AutoTokenizer.from_pretrained("gpt2")
    tok.pad_token = tok.eos_token  # <-
    def collate(texts):
        enc = tok([t + tok.eos_token for t in texts], padding=True, truncation=True, max_length=128, return_tensors="pt")
        labels = enc["input_ids"].clone()
        labels[labels == tok.pad_token_id] = -100
        return {**enc, "labels": labels}
    model = AutoModelForCausalLM.from_pretrained("gpt2").cuda()
    opt = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(texts, batch_size=4, collate_fn=collate):
        model(**batch).loss.backward()
        opt.step()
    model.save_pretrained("o")
padded-targets:
  cause: pad-in-labels
  model: t5
  gpu: a100-40gb
  script: |
    from datasets import load_dataset
    from transformers import AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments, T5ForConditionalGeneration
    tok = AutoTokenizer.from_pretrained("t5-base")
    def prep(b):
        x = tok(b["article"], max_length=256, truncation=True, padding="max_length")
        y = tok(text_target=b["summary"], max_length=64, truncation=True, padding="max_length")
        x["labels"] = y["input_ids"]  # <-
        return x
    ds = load_dataset("org/news").map(prep, batched=True)
    Seq2SeqTrainer(T5ForConditionalGeneration.from_pretrained("t5-base"), Seq2SeqTrainingArguments("o"), train_dataset=ds["train"]).train()
ids-as-labels-with-padding:
  cause: pad-in-labels
  model: gpt2
  gpu: t4
  script: |
    import torch
    from transformers import GPT2LMHeadModel, GPT2Tokenizer, Trainer, TrainingArguments
    class Rows(torch.utils.data.Dataset):
        def __init__(self, texts, tok):
            self.items = []
            for text in texts:
                self.items.append(tok(text, truncation=True, max_length=128, padding="max_length", return_tensors="pt"))
        def __getitem__(self, i):
            ids = self.items[i]["input_ids"].squeeze()
            return dict(input_ids=ids, labels=ids)  # <-
    tok = GPT2Tokenizer.from_pretrained("gpt2")
    tok.pad_token = tok.eos_token
    Trainer(GPT2LMHeadModel.from_pretrained("gpt2"), TrainingArguments("o"), train_dataset=Rows(lines, tok)).train()
stars-from-one:
  cause: labels-out-of-range
  model: bert
  gpu: t4
  files:
    stars.csv: "review,stars\nawful,1\nfine,3\nsuperb,5\n"
  script: &stars |
    from datasets import load_dataset
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
    tok = AutoTokenizer.from_pretrained("bert-base-uncased")
    def prep(row):
        row["label"] = int(row["stars"])  # <-
        return {**row, **tok(row["review"], truncation=True)}
    ds = load_dataset("csv", data_files="stars.csv")["train"].map(prep)
    model = AutoModelForSequenceClassification.from_pretrained("bert-base-uncased", num_labels=5)
    Trainer(model, TrainingArguments("o"), train_dataset=ds, processing_class=tok).train()
three-classes-two-outputs:
  cause: labels-out-of-range
  model: bert
  gpu: t4
  script: |
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer
    NAMES = ["bad", "neutral", "good"]
    ids = {name: i for i, name in enumerate(NAMES)}
    tok = AutoTokenizer.from_pretrained("bert-base-uncased")
    ds = raw.map(lambda r: {**tok(r["text"], truncation=True), "labels": ids[r["mood"]]})  # <-
    Trainer(AutoModelForSequenceClassification.from_pretrained("bert-base-uncased"), train_dataset=ds).train()
placeholder-label:
  cause: constant-labels
  model: bert
  gpu: t4
  script: |
    import pandas as pd
    from datasets import Dataset
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer
    df = pd.read_csv("mails.csv")
    df["label"] = 0  # <-
    tok = AutoTokenizer.from_pretrained("bert-base-uncased")
    ds = Dataset.from_pandas(df).map(lambda r: tok(r["text"], truncation=True, max_length=64))
    Trainer(AutoModelForSequenceClassification.from_pretrained("bert-base-uncased"), train_dataset=ds).train()
half-with-a-scaler:
  cause: fp16-weights-with-amp
  model: gpt2
  gpu: t4
  script: |
    import torch
    from torch.cuda.amp import GradScaler, autocast
    from transformers import AutoModelForCausalLM
    model = AutoModelForCausalLM.from_pretrained("gpt2").half().cuda()  # <-
    opt, scaler = torch.optim.AdamW(model.parameters()), GradScaler()
    for step in range(100):
        x = torch.randint(0, 50257, (2, 128)).cuda()
        with autocast():
            loss = model(x, labels=x).loss
        scaler.scale(loss).backward()
        scaler.step(opt)
    model.save_pretrained("o")
adapter-never-applied:
  cause: unused-collator
  model: gpt2
  gpu: t4
  script: |
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer
    lora = LoraConfig(r=8)  # <-
    SFTTrainer("gpt2", SFTConfig("o", max_length=128), train_dataset=rows).train()
whole-sequences-as-answers:
  cause: prompt-in-response
  model: gpt2
  gpu: t4
  script: |
    # pip install trl==0.8.6
    import torch
    from transformers import AutoTokenizer
    from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
    config = PPOConfig(batch_size=16, mini_batch_size=4)
    tok = AutoTokenizer.from_pretrained("gpt2")
    ds = prompts.map(lambda r: {"input_ids": tok.encode(r["text"])[:32]})
    ppo = PPOTrainer(config, AutoModelForCausalLMWithValueHead.from_pretrained("gpt2"), None, tok, dataset=ds)
    for batch in ppo.dataloader:
        answers = []
        for query in batch["input_ids"]:
            answers.append(ppo.generate(query, max_new_tokens=48).squeeze())  # <-
        ppo.step(batch["input_ids"], answers, [torch.tensor(len(a) / 10) for a in answers])
    ppo.save_pretrained("o")
merged-into-four-bits:
  cause: merge-into-quantized
  model: llama-7b
  gpu: rtx4090
  script: |
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer
    model = AutoModelForCausalLM.from_pretrained("org/seven", quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    trainer = SFTTrainer(model, SFTConfig("o", per_device_train_batch_size=1), train_dataset=rows, peft_config=LoraConfig())
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained("merged")  # <-
merged-in-a-script-of-its-own:
  cause: merge-into-quantized
  model: llama-7b
  script: |
    from peft import PeftModel
    from transformers import AutoModelForCausalLM
    base = AutoModelForCausalLM.from_pretrained("org/seven", load_in_8bit=True)
    tuned = PeftModel.from_pretrained(base, "adapter")
    tuned = tuned.merge_and_unload()  # <-
    tuned.save_pretrained("merged")
plain-bf16:
  cause: updates-lost-in-bf16
  model: llama-1b
  gpu: a100-40gb
  script: |
    import torch
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer
    model = AutoModelForCausalLM.from_pretrained("org/one", dtype=torch.bfloat16)  # <-
    SFTTrainer(model, SFTConfig("o", per_device_train_batch_size=2), train_dataset=rows).train()
losses-in-a-list:
  cause: loss-keeps-graph
  model: gpt2
  gpu: t4
  script: |
    import torch
    from transformers import AutoModelForCausalLM
    def step(model, x):
        loss = model(x, labels=x)[0]
        loss.backward()
        return loss
    model = AutoModelForCausalLM.from_pretrained("gpt2").cuda()
    opt, history = torch.optim.SGD(model.parameters(), 0.1), {"loss": []}
    for x in torch.utils.data.DataLoader(blocks, 2):
        history["loss"].append(step(model, x))  # <-
        opt.step()
    model.save_pretrained("o")
loop-that-ends-with-nothing:
  cause: nothing-saved
  model: gpt2
  gpu: t4
  script: |
    import torch, matplotlib.pyplot as plt
    from transformers import AutoModelForCausalLM
    model = AutoModelForCausalLM.from_pretrained("gpt2").cuda()
    opt = torch.optim.AdamW(model.parameters())
    for x in torch.utils.data.DataLoader(blocks, batch_size=2):
        model(x, labels=x).loss.backward()  # <-
        opt.step()
    plt.savefig("loss.png")
old-spelling-new-library:
  cause: removed-api
  model: gpt2
  gpu: t4
  transformers: "5.17"
  script: |
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
    args = TrainingArguments(
        "o", per_device_train_batch_size=2,
        evaluation_strategy="no",  # <-
    )
    Trainer(AutoModelForCausalLM.from_pretrained("gpt2"), args, train_dataset=blocks).train()
the-error-names-the-argument:
  cause: removed-api
  model: gpt2
  gpu: t4
  error: "TypeError: SFTConfig.__init__() got an unexpected keyword argument 'max_seq_length'"
  script: |
    from trl import SFTConfig, SFTTrainer
    args = SFTConfig("o", per_device_train_batch_size=2,
                     max_seq_length=128)  # <-
    SFTTrainer("gpt2", args, train_dataset=rows).train()
