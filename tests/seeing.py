"""Small random vision-language models with their image processors, and rows with pictures for them."""

import copy
import json

import numpy as np
import PIL.Image
import sweep
import tiny
import todays
import torch
import transformers

from snugtune.engine.learner import Learner
from snugtune.engine.runner import Runner
from snugtune.model.blueprint import Blueprint
from snugtune.model.check import checked
from snugtune.model.loading import load
from snugtune.model.network import Network
from snugtune.objectives import objective_for
from snugtune.ops.device import Device
from snugtune.spec.plan import Plan

TOKENS = ["<image>", "<boi>", "<eoi>", "[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>"]
TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IMAGE, OPENS, CLOSES = 261, 262, 263
_QWEN = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
_TILES = {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}}
PROCESSORS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen2_5_vl"), _QWEN),
    "gemma3": {"size": {"height": 28, "width": 28}},
    "gemma4": {"patch_size": 2, "max_soft_tokens": 70},
    "mistral3": {"size": {"longest_edge": 84}, "patch_size": 14},
    **dict.fromkeys(("idefics3", "smolvlm"), _TILES),
}


def save(kind, folder):
    tiled = {"text_config": todays.CONFIGS["gemma3"]["text_config"], "scale_factor": 1, "pad_token_id": 0}
    tiled["text_config"] = {k: v for k, v in tiled["text_config"].items() if k not in ("sliding_window", "layer_types")}
    fields = copy.deepcopy(
        todays.CONFIGS.get(kind, tiled | {"vision_config": todays.CONFIGS["gemma3"]["vision_config"]})
    )
    if kind.startswith("qwen"):
        fields["vision_config"]["patch_size"] = 4
    if kind == "gemma4":
        fields["vision_config"] |= {"patch_size": 2, "position_embedding_size": 128}
        fields["text_config"]["use_bidirectional_attention"] = "vision"
    config = transformers.AutoConfig.for_model(kind, **fields)
    config.image_token_id, config.boi_token_id, config.eoi_token_id = IMAGE, OPENS, CLOSES
    sweep.save(sweep.model_types()[kind], config, folder)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    written = {"gemma3": "<boi>"}.get(kind, "<boi><image><eoi>" if kind.startswith("qwen") else "<image>")
    tokenizer.chat_template = template(written)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[kind]))
    return folder


def template(written):
    """ChatML that has this for each image."""
    parts = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    parts += "{{ p.text if p.type == 'text' else '" + written + "' }}{% endfor %}{% endif %}"
    return tiny.CHATML.replace("{{ m.content }}", parts)


def learner(inputs, device=None):
    """On the path that the check at load chooses, with adapters that have an effect."""
    blueprint, _ = checked(Blueprint(inputs.data.job, inputs.source, torch.float32, images=inputs.data.images), 200)
    network = Network(blueprint, device or Device("cpu"))
    load(network, Plan())
    network.use_tokenizer(inputs.tokenizer, (4,))
    for name, weight in network.trained().items():
        if name.endswith("lora_b"):
            weight.data.copy_(0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)))
    return Learner(Runner(network), objective_for(network))


def picture(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def rows(task="sft"):
    """The first two differ only in their picture, and the last two share the first of theirs."""
    asked = [("<image>What?", [picture(40, 24)]), ("<image>What?", [picture(40, 24, 1)]), ("No picture.", [])]
    asked += [("Is <image> like <image>?", [picture(20, 60, 2), picture(33, 31, seed)]) for seed in (3, 4)]
    answers = {"completion": "A cat."} if task == "sft" else {"chosen": "A cat.", "rejected": "No."}
    return [{"prompt": prompt, "images": images} | answers for prompt, images in asked]
