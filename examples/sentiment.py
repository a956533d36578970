"""A reward: how positive a BERT on the CPU finds the answer, from 0 to 1."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
bert = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()


@torch.no_grad()
def grade(query: str, response: str) -> float:
    logits = bert(**tokenizer(response, truncation=True, return_tensors="pt")).logits[0]
    return logits.softmax(-1)[bert.config.label2id["POSITIVE"]].item()
