"""Rollouts of tiny models, for the tests of PPO and GRPO."""

import numpy as np
import tiny
import torch

from snugtune.data.example import Example


def grade(query, response):
    return sum(map(str.isalpha, response)) / 4 + len(query)


def prompts(lengths=(5, 17, 2)):
    rng = np.random.default_rng(0)
    return [Example(tiny.span(rng, n, False), row=row, query="q" * row) for row, n in enumerate(lengths)]


def learner(model, task, plan=None, device=None, **fields):
    fields = {"reward": grade, "max_new_tokens": 9, "group_size": 4, "temperature": 0.9} | fields
    made = tiny.learner(model, task, plan, device, **fields)
    made.network.use_tokenizer(tiny.tokenizer(), tuple(range(4, 34)))
    if made.objective.remembers_start(False):
        made.network.start.remember()
    return made


def rewards(learner, examples):
    """(prompts, answers), worked out again from the tokens."""

    def text(tokens):
        kept = tokens[:-1] if tokens[-1] in learner.network.end_tokens else tokens
        return learner.network.tokenizer.decode(kept.tolist(), skip_special_tokens=True)

    return [[grade(example.query, text(branch.tokens)) for branch in example.branches] for example in examples]


def move(learner, size, seed=2):
    """Change the trained weights, as an earlier step would have."""
    generator = torch.Generator().manual_seed(seed)
    for weight in learner.network.trained().values():
        weight.data += size * torch.randn(weight.shape, generator=generator).to(weight.device)


def gradient(learner, examples):
    metrics = learner.gradient(examples)
    sums = (total.detach().cpu().clone() for total in learner.gradients.sums)
    return metrics, dict(zip(learner.network.trained(), sums, strict=True))


def stock_outputs(model, example, temperature=0.9):
    """For each answer, from a stock model: its tokens' log-probabilities and the hidden states that predict them."""
    for tokens, trained in tiny.sequences(example):
        output, read = model(input_ids=tokens.long(), output_hidden_states=True), trained[0, 1:]
        logprobs = (output.logits[0, :-1] / temperature).log_softmax(-1).gather(1, tokens[0, 1:, None].long())
        yield logprobs[read, 0], output.hidden_states[-1][0, :-1][read]
