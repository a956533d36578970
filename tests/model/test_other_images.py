"""Images for the families that go a row at a time, against their own processors, stock transformers and PEFT."""

import image_sweep
import pytest
import seeing
import sweep
import transformers

import snugtune
from snugtune.api.setup import open_inputs
from snugtune.data.images.own_processor import OwnProcessor
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

WITH_TORCHVISION = ["llava_onevision", "internvl", "aya_vision", "lfm2_vl", "glm4v", "llama4", "paddleocr_vl", "qwen4"]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Its tower is larger than its language model."""
    folder = tmp_path_factory.mktemp("llava")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    text = {"model_type": "llama", "intermediate_size": 32, "vocab_size": 512, **sizes}
    tower = {"model_type": "clip_vision_model", "intermediate_size": 256, "image_size": 28, "patch_size": 7, **sizes}
    config = transformers.LlavaConfig(text_config=text, vision_config=tower, vision_feature_layer=-1)
    processor = image_sweep.processor_for("llava", config)
    config.image_token_id = processor.image_token_id
    sweep.save("LlavaForConditionalGeneration", config, folder)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tune_vision", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_loss_gradients_samples_and_export_are_the_stock_models(llava, tmp_path, tune_vision):
    assert image_sweep.judge("LlavaForConditionalGeneration", llava, tmp_path, tune_vision=tune_vision) == "rows"


def test_the_comparison_notices_images_in_the_wrong_order(llava, tmp_path, monkeypatch):
    inputs = OwnProcessor.inputs
    monkeypatch.setattr(OwnProcessor, "inputs", lambda self, images: inputs(self, images[::-1]))
    with pytest.raises(sweep.Wrong):
        image_sweep.judge("LlavaForConditionalGeneration", llava, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["llava_next", *WITH_TORCHVISION])
def test_the_same_for_other_families(kind, tmp_path):
    if kind in WITH_TORCHVISION:
        pytest.importorskip("torchvision")
    base = image_sweep.save(kind, tmp_path / "base")
    path = image_sweep.judge(image_sweep.model_types()[kind], base, tmp_path)
    assert path == ("packed" if kind == "qwen4" else "rows")


def test_an_image_token_in_an_answer_is_no_place_for_an_image(llava):
    """A model may sample one, and its own forward pass would then refuse the row."""
    inputs = open_inputs(Job(model=str(llava), data=seeing.rows("dpo")[:1], eval_fraction=0))
    (example,), network = inputs.data.whole, seeing.learner(inputs).network
    before = network.logprobs(network.pack([example]))[0]
    example.branches[0].tokens[3] = network.tower.token
    after = network.logprobs(network.pack([example]))[0]
    assert after.isfinite().all() and after[:3].tolist() == before[:3].tolist()


def test_a_processor_that_rewrites_the_text_around_an_image_is_refused(llava, monkeypatch):
    call = transformers.LlavaProcessor.__call__

    def rewriting(self, text, **options):
        return call(self, text=[text[0].replace("<image>l", "<image> l")], **options)

    monkeypatch.setattr(transformers.LlavaProcessor, "__call__", rewriting)
    with pytest.raises(InputError, match="cannot give images to this llava: its processor's input_ids depend"):
        open_inputs(Job(model=str(llava), data=seeing.rows()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_other_tasks_train(llava, tmp_path, task):
    rows = seeing.rows(task) if task == "dpo" else [row | {"completion": None} for row in seeing.rows()]
    job = {"reward": lambda query, response: len(response), "group_size": 2} if task == "grpo" else {}
    job |= {"max_new_tokens": 4, "max_steps": 2, "warmup": 0, "eval_fraction": 0}
    run = snugtune.train(model=str(llava), data=rows, task=task, out=str(tmp_path), **job)
    assert any(line.get("grad_norm") for line in run.metrics)
