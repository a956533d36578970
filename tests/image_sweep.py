"""Is snugtune right on a family's images? A small random model with its processor, against both of them and PEFT."""

import inspect
import re

import peft
import seeing
import stock
import sweep
import tiny
import torch
import transformers
from transformers.models.auto import image_processing_auto, processing_auto

import snugtune
from snugtune.api.setup import open_inputs
from snugtune.rollout.sampler import Sampling, sample
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan

_BORROWED = {"fast_vlm": "llava", "glm_ocr": "glm46v", "glmga": "glm46v", "cosmos3_omni": "qwen3_vl"}
_VOCABULARY = 512


def model_types():
    return dict(transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def processor_for(kind, config):
    """The family's own with its default settings, around a tokenizer that has every token which its source names."""
    kind = _BORROWED.get(kind, kind)
    builder = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[kind])
    source, takes = inspect.getsource(inspect.getmodule(builder)), inspect.signature(builder.__init__).parameters
    written = set(re.findall(r"""["'](<[\w|/▁｜-]+>|\[[A-Z_]+\])["']""", source))
    names = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - {"bos_token", "eos_token", "pad_token"}
    defaults = {name: each.default for name, each in takes.items() if isinstance(each.default, str | int)}
    tokenizer = tiny.tokenizer(extra_special_tokens={name: defaults.get(name, f"<{name}>") for name in sorted(names)})
    tokenizer.add_tokens(sorted(written), special_tokens=True)
    parts = {
        "tokenizer": tokenizer,
        "image_processor": _image_processor(kind, config.vision_config, defaults.get("img_size")),
    }
    if "video_processor" in takes:
        parts["video_processor"] = transformers.Qwen2VLVideoProcessor()
    if "feature_extractor" in takes:
        parts["feature_extractor"] = transformers.WhisperFeatureExtractor()
    if "vision_feature_select_strategy" in takes:  # LLaVA's processors are told of the tower.
        parts["vision_feature_select_strategy"] = getattr(config, "vision_feature_select_strategy", "default")
    if "num_additional_image_tokens" in takes:
        parts |= {"patch_size": config.vision_config.patch_size, "num_additional_image_tokens": 1}
    if kind == "llama4":
        parts["patch_size"] = config.vision_config.patch_size
    if "num_image_tokens" in takes:
        parts["num_image_tokens"] = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    processor = builder(**parts)
    processor.chat_template = tokenizer.chat_template = seeing.template(str(processor.image_token))
    return processor


def _image_processor(kind, tower, side):
    """Default settings do not always go with the default config."""
    backends = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[kind]
    builder = getattr(transformers, backends.get("pil") or backends["torchvision"])
    if side:
        tower.image_size = side
    side = getattr(tower, "image_size", None)
    side = side[0] if isinstance(side, list | tuple) else side
    if hasattr(builder, "patch_size") and hasattr(builder, "merge_size"):
        return builder(patch_size=tower.patch_size)
    if side and getattr(builder, "crop_size", None):
        return builder(crop_size={"height": side, "width": side}, size={"shortest_edge": side})
    is_square = side and "height" in (getattr(builder, "size", None) or ())
    return builder(size={"height": side, "width": side}) if is_square else builder()


def save(kind, folder):
    """With the first small config that transformers itself can train on a row with images."""
    failures = []
    for make in sweep.small_configs(kind):
        try:
            config = make()
            processor = processor_for(kind, config)
            _give_tokens(config, processor)
            sweep.save(model_types()[kind], config, folder)
            processor.save_pretrained(folder)
            _loss(sweep.load(model_types()[kind], folder), processor, seeing.rows()).backward()
        except Exception as error:
            failures.append(error)
        else:
            return folder
    raise failures[0]


def _give_tokens(config, processor):
    kind, text, tokenizer = config.model_type, config.get_text_config(), processor.tokenizer
    text.vocab_size, text.max_position_embeddings = _VOCABULARY, 2**14
    for name in [name for name in config.to_dict() if re.fullmatch(r"(image|video|vision).*token_(id|index)", name)]:
        setattr(config, name, _VOCABULARY - 1)
    patch = getattr(processor, "img_patch_token", None)
    config.image_token_id = tokenizer.convert_tokens_to_ids(patch or str(processor.image_token))
    for part, name in ((config.vision_config, "out_hidden_size"), (config.vision_config, "projector_output_dim")):
        if hasattr(part, name):
            setattr(part, name, text.hidden_size)
    if kind == "llama4":
        config.vision_config.update({"intermediate_size": 128, "vision_output_dim": 32, "projector_input_dim": 32})
        config.vision_config.update({"projector_output_dim": 32})
    if kind.startswith(("glm", "paddle")) and (rope := getattr(text, "rope_parameters", None)):
        size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    if isinstance(getattr(config, "vision_feature_layer", None), int):
        config.vision_feature_layer = -1


def _inputs(processor, row, answered=True):
    """As the model's own processor makes them. The template ends an answer with a newline, which is not trained."""
    content = [{"type": "text", "text": piece} for piece in row["prompt"].split("<image>")]
    for place in range(len(content) - 1, 0, -1):
        content.insert(place, {"type": "image"})
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    text += (row["completion"] + "<|im_end|>") * answered
    images = [row["images"]] if row["images"] else None
    return processor(images=images, text=[text], return_tensors="pt").to(torch.float32)


def _loss(model, processor, rows):
    logprobs = []
    for row in rows:
        inputs, count = _inputs(processor, row), len(row["completion"]) + 1
        logits = model(**inputs, use_cache=False).logits[0, -count - 1 : -1]
        logprobs.append(logits.log_softmax(-1).gather(1, inputs["input_ids"][0, -count:, None]))
    return -torch.cat(logprobs).mean()


def judge(architecture, base, work, **fields):
    """Returns the path that it takes. Raises `sweep.Wrong`, or whatever snugtune or PEFT raised."""
    rows, processor = seeing.rows(), transformers.AutoProcessor.from_pretrained(base)
    job = {"model": str(base), "data": rows, "dtype": "float32", **fields}
    inputs = open_inputs(Job(**job, eval_fraction=0))
    learner, examples = seeing.learner(inputs), list(inputs.data.whole)
    network, depth = learner.network, len(learner.network.layers)
    adapter = stock.saved(network, work / "adapter")
    model = peft.PeftModel.from_pretrained(sweep.load(architecture, base), adapter, is_trainable=True).eval()
    loss = _loss(model, processor, rows)
    loss.backward()
    smallest = Plan(64, 16, depth, depth, depth) if network.blueprint.recomputes else Plan(64)
    for rung, plan in {"kept": Plan(8192), "streamed": smallest}.items():
        learner.runner.follow(plan)
        metrics, gradients = tiny.gradient(learner, examples)
        sweep.assert_close(f"the loss, {rung}", metrics["loss"], loss.item())
        if (gap := sweep.gap(gradients, sweep.stock_gradients(model, network))) > sweep.TOLERANCE:
            raise sweep.Wrong(f"the gradients, {rung}, differ by {gap:.1e}")
    _check_sample(learner, model, processor, examples[-1], rows[-1])
    run = snugtune.train(**job, eval_data=rows[:1], max_steps=1, max_new_tokens=2, warmup=0, out=str(work / "run"))
    run.export(work / "merged")
    processor = transformers.AutoProcessor.from_pretrained(work / "merged")
    loss = _loss(sweep.load(architecture, work / "merged"), processor, rows[:1])
    sweep.assert_close("the export's loss", loss.item(), run.evaluate()["loss"])
    return sweep.path_of(network.blueprint)


@torch.no_grad()
def _check_sample(learner, model, processor, example, row):
    inputs = _inputs(processor, row, answered=False)
    prompt = example.trunk.tokens[: inputs["input_ids"].shape[1]]
    sampling, images = Sampling(3, (), 0.0), [example.trunk.images]
    (answer,) = sample(learner.network, [prompt], sampling, learner.runner, images=images)
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "use_cache": False}
    made = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    wanted = torch.cat(made.logits).log_softmax(-1).amax(-1).sum().item()
    sweep.assert_close("a sample's log-probability", float(answer.logprobs.sum()), wanted)
