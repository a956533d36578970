"""Small random models and an offline tokenizer, for tests."""

from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from snugtune.data.example import Example, Span
from snugtune.engine import hardware
from snugtune.engine.learner import Learner
from snugtune.engine.rehearsal import Rehearsal
from snugtune.engine.runner import Runner
from snugtune.model.blueprint import Blueprint
from snugtune.model.check import checked
from snugtune.model.loading import load
from snugtune.model.network import Network
from snugtune.objectives import objective_for
from snugtune.ops.candidates import first_choices
from snugtune.ops.device import Device
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.storage.source import open_source

SHARED = Path(__file__).resolve().parents[2] / "shared"
SPECIALS = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 272
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SIZE = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 512}
_DECODER = _SIZE | {"intermediate_size": 128, "num_key_value_heads": 2}
_GEMMA = _DECODER | {"head_dim": 16}
_ENCODER = _SIZE | {"intermediate_size": 128}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = _GEMMA | {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# Its last two layers take the keys and values of the first two.
_GEMMA_4 = _GEMMA | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_4 |= {"sliding_window": 7, "global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 2.0}
_GEMMA_4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
FAMILIES = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 7},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 7, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA
    | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "qwen2": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _GEMMA,
    "qwen3_moe": _GEMMA | _EXPERTS,
    "qwen3_5_text": _DELTA,
    "gemma4_text": _GEMMA_4,
    "gpt_oss": _GEMMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7},
    "deepseek_v3": _DECODER | _LATENT | {"num_key_value_heads": 4},
    "phi3": _DECODER | {"sliding_window": 9, "original_max_position_embeddings": 512},
    "falcon": _SIZE,
    "gpt2": _SIZE | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "summary_first_dropout": 0.0},
    "granite": _DECODER | {"logits_scaling": 4.0},
    "cohere": _DECODER,
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "bert": _ENCODER | _NO_DROPOUT,
    "roberta": _ENCODER | _NO_DROPOUT,
    "distilbert": _SIZE | {"hidden_dim": 128, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "modernbert": _ENCODER | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2, "classifier_pooling": "mean"},
}
_SCALED = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "llama_4_scaling_beta": 0.5,
    "original_max_position_embeddings": 8,
}
# These differ little from one above, and are tested only for what differs.
RELATIVES = {
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},  # It is a mixture that is not fused.
    "olmo_hybrid": _DECODER | {"layer_types": _DELTA["layer_types"]},  # Its rows go one at a time.
    "ministral3": _GEMMA | {"rope_parameters": _SCALED},
}
ENCODERS = ("bert", "roberta", "distilbert", "modernbert")


def tokenizer(chat=True, encoder=False, **options):
    """One token a byte."""
    vocabulary = {token: index for index, token in enumerate(SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    names = {"bos_token": "<s>", "eos_token": "<|im_end|>" if chat else "</s>", "pad_token": "<pad>"}
    if encoder:
        ends = [("<s>", 1), ("</s>", 2)]
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B </s>", ends)
        names |= {"cls_token": "<s>", "sep_token": "</s>"}
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names, **options)
    made.chat_template = CHATML if chat else None
    return made


def save(family, folder, **changes):
    """Write a random model of this family, with a tokenizer, and return its folder as text."""
    encoder = family in ENCODERS
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2 if encoder else 4}
    config = transformers.AutoConfig.for_model(
        family, **((FAMILIES | RELATIVES)[family] | ids | {"initializer_range": 0.1} | changes)
    )
    torch.manual_seed(0)
    builder = transformers.AutoModel if encoder else transformers.AutoModelForCausalLM
    model = builder.from_config(config)
    for name, tensor in model.state_dict().items():  # As they start, these would have next to no effect.
        if name.endswith(("A_log", "sinks", "layer_scalar")):
            tensor.normal_(mean=-3.0 if name.endswith("A_log") else 1.0, std=0.3)
    model.save_pretrained(folder)
    tokenizer(chat=not encoder, encoder=encoder).save_pretrained(folder)
    return str(folder)


def span(rng, length, trained):
    return Span(rng.integers(5, 261, length).astype(np.int32), np.broadcast_to(trained, length).copy())


def rows(task, lengths=(12, 31, 5, 120, 18), seed=0):
    """Random examples for a task."""
    rng = np.random.default_rng(seed)
    if task in ("dpo", "reward"):
        answers = [(span(rng, n // 2 + 1, True), span(rng, 3 + row, True)) for row, n in enumerate(lengths)]
        return [Example(span(rng, n, False), answers[row], row=row) for row, n in enumerate(lengths)]
    return [Example(span(rng, n, np.arange(n) > n // 3), label=row % 3, row=row) for row, n in enumerate(lengths)]


def sequences(example):
    """Its (tokens, trained) as a stock model takes them: one row each, with the prompt repeated."""
    paths = [(example.trunk, branch) for branch in example.branches] or [(example.trunk,)]
    return [
        tuple(
            torch.from_numpy(np.concatenate([getattr(s, part) for s in path]))[None] for part in ("tokens", "trained")
        )
        for path in paths
    ]


def card(dtype=torch.float16):
    """This machine's card, with every operation's first candidate."""
    found = hardware.this_card()
    return hardware.device_for(found, first_choices(found.abilities, dtype))


def rehearse(learner, shapes):
    """What a run does before its first update, with `shapes` as its hard pass."""
    rehearsal = Rehearsal(learner.runner, learner.gradients)
    rehearsal.check(lambda tokens: shapes)
    rehearsal.hard_pass(learner.objective, lambda tokens: shapes)


def network(model, task="sft", plan=None, device=None, **fields):
    job = Job.read(**({"model": str(model), "dtype": "float32"} | fields)).filled(task)
    labels = ("a", "b", "c") if task == "classify" else ()
    blueprint, _ = checked(Blueprint(job, open_source(str(model)), getattr(torch, job.dtype), labels), 200)
    made = Network(blueprint, device or Device("cpu"))
    load(made, plan or Plan())
    return made


def learner(model, task="sft", plan=None, device=None, *, nudged=True, **fields):
    """With `nudged`, adapters start away from zero, so that both of their factors have gradients."""
    made = network(model, task, plan, device, **fields)
    generator = torch.Generator().manual_seed(1)
    for name, weight in made.trained().items():
        if nudged and name.endswith("lora_b"):
            weight.data.copy_(0.05 * torch.randn(weight.shape, generator=generator))
    return Learner(Runner(made), objective_for(made))


def gradient(learner, examples):
    """The metrics, and each trained weight's gradient by name."""
    metrics = learner.gradient(learner.objective.prepare(examples, learner.runner, 1))
    sums = (total.detach().cpu().clone() / learner.loss_scale for total in learner.gradients.sums)
    return metrics, dict(zip(learner.network.trained(), sums, strict=True))


def distance(found, expected):
    """The size of the difference, as a share of the expected size."""
    found, expected = (tensor.detach().cpu().double() for tensor in (found, expected))
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def assert_same(found, expected, tolerance=1e-4):
    """Each tensor within `tolerance` of its own size, or of the typical size where it is nearly zero."""
    assert found.keys() == expected.keys()
    typical = torch.stack([tensor.float().norm() for tensor in expected.values()]).mean()
    assert typical > 0
    for name, tensor in expected.items():
        assert (found[name].float() - tensor.float()).norm() <= tolerance * max(tensor.float().norm(), typical), name
