"""Is snugtune right on a family? A small random model, stored as its publisher would, against transformers and PEFT."""

import copy
import re
import warnings
from functools import partial

import numpy as np
import peft
import stock
import tiny
import torch
import transformers
from safetensors import safe_open
from transformers.models.auto import modeling_auto

import snugtune
from snugtune.families.clone import clone_makers
from snugtune.rollout.sampler import Sampling, sample
from snugtune.spec.plan import Plan

TOLERANCE = 1e-4
MOST_WEIGHTS = 80_000_000
PAIRS = [("Two and two?", "It is four."), ("Name a colour.", "Green, as grass is."), ("Hi", "Hello to you.")]
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
_DEPTH = re.compile(r"depth|num_(hidden_|global_)?layers|(n|encoder|decoder)_layers?|num_blocks")
_UNSET = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1, "vocabulary_map": {"<image>": 7}}


class Wrong(AssertionError):
    """snugtune gave another result than transformers and PEFT, and said nothing."""


def model_types():
    """Each type that transformers has a causal or a multimodal language model for."""
    causal, wrappers = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    )
    return dict(sorted((causal | wrappers).items()))


def small_configs(kind):
    """The family's default config, made narrow and, where it allows that, shallow."""
    config = transformers.AutoConfig.for_model(kind)
    config = type(config).from_dict(_completed(config.to_dict()))
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        config.is_decoder = True
    for make in clone_makers(config):
        for layers, narrow_towers in ((3, True), (3, False), (8, True), (None, True)):
            yield lambda make=make, how=(layers, narrow_towers): _resized(make(), *how)


def _completed(fields):
    """Some default configs leave out what the model needs."""
    for name, value in fields.items():
        if isinstance(value, dict):
            _completed(value)
        elif value is None and name in _UNSET:
            fields[name] = _UNSET[name]
        elif value is None and name == "num_key_value_heads":
            fields[name] = fields.get("num_attention_heads")
        elif value is None and name == "head_dim" and fields.get("num_attention_heads"):
            fields[name] = fields["hidden_size"] // fields["num_attention_heads"]
    return fields


def _resized(config, layers, narrow_towers):
    text = config.get_text_config()
    depth = text.num_hidden_layers

    def changed(fields, own):
        for name, value in fields.items():
            if isinstance(value, dict) and name.endswith("_config") and name != "per_layer_config":
                part = getattr(own, name, None)
                changed(value, part if hasattr(part, "to_dict") else own)
            elif own is not text:
                if type(value) is int and own is not config and (narrow_towers or _DEPTH.fullmatch(name)):
                    fields[name] = _in_tower(name, value, fields)
            elif "vocab_size" in name and type(value) is int:
                fields[name] = tiny.VOCABULARY
            elif name == "num_kv_shared_layers" and layers:
                fields[name] = min(value, 1)
            elif layers and layers < depth:
                if isinstance(value, list) and len(value) == depth:
                    fields[name] = value[: layers - 1] + value[-1:]
                elif name == "per_layer_config" and value:
                    kept = {int(index): item for index, item in value.items()}
                    fields[name] = {
                        new: kept[old] for new, old in enumerate([*range(layers - 1), depth - 1]) if old in kept
                    }
                elif name in (text.attribute_map.get("num_hidden_layers", "num_hidden_layers"), "decoder_layers"):
                    fields[name] = layers
        return fields

    return type(config).from_dict(changed(config.to_dict(), config))


def _in_tower(name, value, fields):
    """A tower never runs, so it only has to be built and saved."""
    if _DEPTH.fullmatch(name) and not fields.get("layer_types"):
        return min(value, 1)
    if name.endswith(("_heads", "_head")):
        return min(value, 2)
    return min(value, 32) if name.endswith(("hidden_size", "intermediate_size", "embed_dim", "d_model")) else value


def save(architecture, config, folder):
    """Write a random model in its publisher's layout. It raises unless transformers can load and train that on text."""
    builder = getattr(transformers, architecture)
    with torch.device("meta"):
        if sum(weight.numel() for weight in builder(copy.deepcopy(config)).parameters()) > MOST_WEIGHTS:
            raise ValueError("it is too large")
    torch.manual_seed(0)
    model = builder(config)
    with torch.no_grad():  # Every weight must have an effect, so that one which is not loaded shows.
        for weight in model.parameters():
            if weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(std=0.5 * weight.shape[-1] ** -0.5)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    loss = _loss(load(architecture, folder), _examples())
    loss.backward()
    if not loss.isfinite():
        raise ValueError("its loss is not finite")


def save_default(kind, folder):
    """`save`, with the first of `small_configs` that transformers takes. Otherwise it raises the first failure."""
    failures = []
    for make in small_configs(kind):
        try:
            save(model_types()[kind], make(), folder)
        except Exception as error:
            failures.append(error)
        else:
            return folder
    raise failures[0]


def judge(architecture, base, work):
    """Returns the path that it takes. Raises `Wrong`, or whatever snugtune or PEFT raised."""
    path = check_rungs(architecture, base, work / "adapter")
    check_run(architecture, base, work)
    return path


def check_rungs(architecture, base, folder):
    """The loss and the adapters' gradients under each rung, and the log-probabilities of a sample."""
    learner, examples = tiny.learner(base, plan=Plan(chunk=16)), _examples()
    network, depth = learner.network, len(learner.network.layers)
    adapted = partial(_adapted, architecture, base, stock.saved(network, folder))
    model = adapted()
    loss = _loss(model, examples)
    loss.backward()
    expected, rounded = stock_gradients(model, network), False
    plans = {"kept": Plan(chunk=16)}
    if network.blueprint.recomputes:
        plans["recomputed"] = Plan(chunk=16, recomputed=depth - 1)
        plans["streamed"] = Plan(64, 16, depth, depth, depth, tile=16 * network.blueprint.tiles)
    for rung, plan in plans.items():
        learner.runner.follow(plan)
        metrics, gradients = tiny.gradient(learner, examples)
        assert_close(f"the loss, {rung}", metrics["loss"], loss.item())
        if (apart := gap(gradients, expected)) <= TOLERANCE:
            continue
        # Some random models magnify rounding so much that transformers differs from itself by more.
        if not (rounded := any(apart <= 3 * gap(other, expected) for other in _rounded_otherwise(adapted, network))):
            raise Wrong(f"the gradients, {rung}, differ by {apart:.1e}")
    prompt = examples[0].trunk.tokens
    (answer,) = sample(network, [prompt], Sampling(4, (), 0.0), learner.runner)
    tokens = torch.from_numpy(np.concatenate([prompt, answer.tokens]))[None]
    with torch.no_grad():
        ends = range(len(prompt), tokens.shape[1])
        logits = torch.cat([model(input_ids=tokens[:, :end].long(), use_cache=False).logits[:, -1] for end in ends])
        wanted = logits.log_softmax(-1).gather(1, tokens[0, len(prompt) :, None].long()).sum().item()
    assert_close("a sample's log-probability", float(answer.logprobs.sum()), wanted)
    return path_of(network.blueprint) + ", within stock rounding" * rounded


def path_of(blueprint):
    path = "fused" if blueprint.fused else "packed" if blueprint.packed else "rows"
    return path + ", kept only" * (not blueprint.recomputes)


def check_run(architecture, base, work):
    """A whole run: PEFT and the export give its loss, and the export has every tensor of the base."""
    job = {"model": str(base), "data": CHATS, "eval_data": CHATS, "max_steps": 1, "batch_size": 3, "warmup": 0}
    job["max_new_tokens"] = 2
    run = snugtune.train(**job, learning_rate=3e-3, dtype="float32", out=str(work / "run"))
    before, *_, after = (line["eval_loss"] for line in run.metrics if "eval_loss" in line)
    if abs(after - before) < 10 * TOLERANCE * before:
        raise Wrong("an update did not change the loss")
    run.export(work / "merged")
    with torch.no_grad():
        assert_close("PEFT's loss", _chat_loss(_adapted(architecture, base, work / "run" / "model")), after)
        assert_close("the export's loss", _chat_loss(load(architecture, work / "merged")), after)
    if lost := keys(base) - keys(work / "merged"):
        raise Wrong(f"the export lacks {min(lost)}")


def keys(folder):
    return {key for path in folder.glob("*.safetensors") for key in safe_open(path, "pt").keys()}  # noqa: SIM118


def _examples():
    return tiny.rows("sft", (12, 31, 5, 18))


def load(architecture, folder, attention="eager"):
    builder = getattr(transformers, architecture)
    return builder.from_pretrained(folder, attn_implementation=attention, dtype=torch.float32).eval()


def _adapted(architecture, base, folder, attention="eager"):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        model = peft.PeftModel.from_pretrained(load(architecture, base, attention), folder, is_trainable=True).eval()
    if any("missing adapter keys" in str(warning.message) for warning in heard):
        raise Wrong("PEFT misses keys of the adapter")
    return model


def _logprobs(model, tokens):
    logits = model(input_ids=tokens.long(), use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[0, 1:, None].long())[:, 0]


def _loss(model, examples):
    rows = [row for example in examples for row in tiny.sequences(example)]
    return -torch.cat([_logprobs(model, tokens)[trained[0, 1:]] for tokens, trained in rows]).mean()


def _chat_loss(model):
    tokenizer, logprobs = tiny.tokenizer(), []
    for row in CHATS:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]
        logprobs.append(_logprobs(model, torch.tensor([tokens]))[len(prompt) - 1 :])
    return -torch.cat(logprobs).mean().item()


def assert_close(what, found, expected):
    if not abs(found - expected) <= TOLERANCE * abs(expected):
        raise Wrong(f"{what}: {found:.5f} and {expected:.5f}")


def stock_gradients(model, network):
    """Experts without a gate have an up_proj in the place of the gate_up_proj."""
    found, ours = stock.gradients(model), network.trained()
    return {name if name in ours else name.replace("gate_up_proj_", "up_proj_"): x for name, x in found.items()}


def _rounded_otherwise(adapted, network):
    """The stock gradients with transformers' default attention, and then in float64."""
    for attention, dtype in ((None, torch.float32), ("eager", torch.float64)):
        model = adapted(attention).to(dtype)
        _loss(model, _examples()).backward()
        yield stock_gradients(model, network)


def gap(found, expected):
    """The largest distance, as a share of that tensor's size, or of the typical size where it is nearly zero."""
    if odd := found.keys() ^ expected.keys():
        raise Wrong(f"only one side trains {min(odd)}")
    typical = torch.stack([tensor.norm() for tensor in expected.values()]).mean()
    gaps = [(found[name] - tensor).norm() / max(tensor.norm(), typical) for name, tensor in expected.items()]
    return torch.stack(gaps).max().nan_to_num(torch.inf).item()
