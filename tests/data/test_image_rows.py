"""Images in rows: their forms, their faults, their tokens and their cuts."""

import base64
import io
import json
import tracemalloc

import datasets
import numpy as np
import PIL.Image
import pytest
import seeing
import transformers
from tokenizers.processors import TemplateProcessing

from snugtune.api.setup import open_inputs
from snugtune.data.images.image import read_image
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

PICTURE = seeing.picture(40, 24)


def file_of(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


JPEG = file_of(PICTURE, "JPEG")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(seeing.save("qwen3_vl", tmp_path_factory.mktemp("model")))


def opened(model, data, **fields):
    return open_inputs(Job(model=model, data=data, eval_fraction=0, **fields)).data


def written(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "rows.jsonl")


def chat(content):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A cat."}]}


def test_every_form_gives_the_same_row(model, tmp_path):
    (tmp_path / "a.png").write_bytes(data := file_of(PICTURE))
    coded, text = base64.b64encode(data).decode(), {"type": "text", "text": "What?"}
    parts = [
        {"type": "image", "image": "a.png"},
        {"type": "image_url", "value": "a.png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{coded}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": coded}},
        {"inlineData": {"mimeType": "image/png", "data": coded}},
        {"image": {"format": "png", "source": {"bytes": coded}}},
    ]
    rows = [chat([part, text]) for part in parts]
    rows += [chat(content) | {"images": ["a.png"]} for content in ("<image>What?", "What?", [{"type": "image"}, text])]
    rows += [chat("<img>a.png</img>What?"), chat("<image 1>What?") | {"image_1": f"..\\{tmp_path.name}\\a.png"}]
    plain = {"question": "What?", "answer": "A cat."}
    table = datasets.Dataset.from_list([plain | {"photo": PICTURE}])
    table.to_parquet(tmp_path / "rows.parquet")
    sources = [written(tmp_path, *rows), [plain | {"image": PICTURE}], table, str(tmp_path / "rows.parquet")]
    sources += [[{"texts": [{"user": "What?", "assistant": "A cat."}], "images": [data], "image_path": "gone.png"}]]
    examples = [example for source in sources for example in opened(model, source).whole]
    examples += opened(model, written(tmp_path, plain | {"file_name": "a.png"})).whole
    for as_text in ('["a.png"]', "['a.png']"):  # as a table holds a list
        examples += opened(model, written(tmp_path, plain | {"images": as_text})).whole
    for template in ("What?", "{image}What?"):
        captions = [{"image": PICTURE, "caption": "A cat."}]
        examples += opened(model, captions, prompt_template=template, answer_column="caption").whole
    assert len(examples) == len(rows) + 9
    for example in examples:
        text = transformers.AutoTokenizer.from_pretrained(model).decode(example.trunk.tokens)
        assert (
            text
            == f"<|im_start|>user\n<boi>{'<image>' * 15}<eoi>What?<|im_end|>\n<|im_start|>assistant\nA cat.<|im_end|>"
        )
        assert example.trunk.images[0].image.decoded().tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "there is no image file"),
        (file_of(PICTURE)[:-200], "cut short"),
        (file_of(PICTURE, "JPEG")[:-200], "cut short"),
        (JPEG[:-300] + b"\xff\x55" * 9 + JPEG[-300:], "cannot be shown"),
        (b"words", "none of the formats"),
        (file_of(PIL.Image.new("1", (9000, 9000))), "over the limit of 64 megapixels"),
        (file_of(PICTURE, "GIF", save_all=True, append_images=[seeing.picture(40, 24, 1)]), "2 frames"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_named_with_its_row(model, tmp_path, content, cause):
    if content:
        (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(InputError, match=f"rows.jsonl, row 2: (?=.*bad.png).*{cause}"):
        opened(model, written(tmp_path, chat("Hello"), chat("What?") | {"image": "bad.png"}))


@pytest.mark.parametrize(
    ("row", "fields", "cause"),
    [
        (chat("What?") | {"image": "https://example.invalid/a.png"}, {}, "never fetched"),
        (chat("<image><image>") | {"image": PICTURE}, {}, "places for 2 images, and it gives 1"),
        (chat("What?") | {"image": PICTURE}, {"max_length": 24}, "leaves no room"),
        ({"image": PICTURE, "text": "A cat."}, {}, "no question"),
        (chat("<image>What?") | {"image_id": "COCO_1"}, {}, "an <image> tag, but no image"),
        (chat("What?") | {"photo": "gone.jpg"}, {}, "(?s)no image file.*--ignore-columns photo"),
        (chat("What?") | {"image": 7}, {"image_column": "image"}, "an image is a number"),
        ({"question": "Draw.", "answer": "<image>", "image": PICTURE}, {}, "an image in an answer"),
        (chat("<ref-object>?") | {"image": PICTURE, "objects": {"ref": ["cat"]}}, {}, '"objects" would not be used'),
        ({"image": PICTURE, "label": "cat"}, {}, "holds images, but the task classify takes no images"),
        ({"image": None, "answer": "A cat."}, {"prompt_template": "{image}What?", "image_column": "image"}, "is empty"),
        (
            {"image": PICTURE, "text": "What?", "label": "a"},
            {"task": "classify"},
            "takes no images",
        ),
    ],
)
def test_what_cannot_be_trained_is_refused(model, row, fields, cause):
    with pytest.raises(InputError, match=cause):
        opened(model, [row], **fields)


def test_whole_photos_are_checked_without_being_decoded(monkeypatch):
    files = [JPEG, file_of(PICTURE, "JPEG", progressive=True), file_of(PICTURE)]
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda self: pytest.fail("It was decoded."))
    assert {(image.width, image.height) for image in map(read_image, files)} == {PICTURE.size}


@pytest.mark.parametrize(
    ("row", "fields", "text"),
    [
        (chat("What does <image> do in SVG?"), {}, "<image> do"),
        (chat("What is \ufdd1?"), {}, "user\nWhat is \ufdd1?"),
        ({"question": "Open gone.png", "answer": "gone.png", "url": "https://example.invalid/a.png"}, {}, "Open gone"),
        ({"image": "python:3.11", "answer": "Yes."}, {"prompt_template": "Is {image} safe?"}, "Is python:3.11 safe?"),
        ({"url": "a.png", "label": "ad"}, {"prompt_template": "URL: {url}"}, "URL: a.png"),
        ({"image": "a.png", "answer": "Yes."}, {"prompt_template": "Is {image}?", "run_format": 4}, "Is a.png?"),
        (chat("<image>What?") | {"file_name": "a.png"}, {"ignore_columns": ["file_name", "image"]}, "<image>What?"),
    ],
)
def test_text_about_images_stays_text(model, tmp_path, row, fields, text):
    PICTURE.save(tmp_path / "a.png")
    data = opened(model, written(tmp_path, row, row | {"label": "other"} if "label" in row else row), **fields)
    assert not data.images
    assert text in transformers.AutoTokenizer.from_pretrained(model).decode(next(iter(data.whole)).trunk.tokens)


def test_files_that_are_there_are_used_or_asked_about(model, tmp_path):
    PICTURE.save(tmp_path / "a.png"), seeing.picture(24, 40).save(tmp_path / "b.png")
    plain = {"question": "What?", "answer": "A cat."}

    def names(row, **fields):
        (example,) = opened(model, written(tmp_path, row), **fields).whole
        return [each.image.name for each in example.trunk.images]

    for column in ("source", "input"):
        with pytest.raises(InputError, match=f"--image-column {column}, or --ignore-columns {column}"):
            names(plain | {column: "a.png"})
        assert names(plain | {column: "a.png"}, image_column=column) == ["a.png"]
    two = plain | {"image": "a.png", "before": "b.png"}
    assert names(two, prompt_template="{before} or {image}: {question}") == ["b.png", "a.png"]
    with pytest.raises(InputError, match=r'row 2: there is no image file "N/A"'):
        opened(model, written(tmp_path, plain | {"photo": "a.png"}, plain | {"photo": "N/A"}))


def test_a_chat_gets_the_start_token_that_the_processor_would_add(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(seeing.save("qwen3_vl", tmp_path))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save_pretrained(tmp_path)
    (example,) = opened(str(tmp_path), [chat("What?") | {"image": PICTURE}]).whole
    assert tokenizer.decode(example.trunk.tokens[:2]) == "<s><|im_start|>"
    assert tokenizer.decode(example.trunk.tokens[example.trunk.trained]) == "A cat.<|im_end|>"


def test_images_are_read_as_a_viewer_shows_them():
    exif, marked = PIL.Image.Exif(), PIL.Image.new("RGB", (32, 16), "blue")
    exif[0x0112] = 6  # The stored left edge is the top.
    marked.paste("red", (0, 0, 16, 16))
    for format in ("JPEG", "PNG", "WEBP", "TIFF"):
        image = read_image(file_of(marked, format, exif=exif))
        assert (image.width, image.height) == image.decoded().size == (16, 32)
        assert np.allclose(image.decoded().getpixel((12, 2)), (255, 0, 0), atol=12)
    palette = PIL.Image.new("P", (4, 4))
    palette.putpalette([0, 128, 0])
    for data, colour in [
        (file_of(PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (file_of(palette), (0, 128, 0)),
        (file_of(palette, transparency=0), (255, 255, 255)),
        (file_of(PIL.Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (file_of(PIL.Image.new("I;16", (4, 4), 0x8000)), (128, 128, 128)),
    ]:
        assert np.allclose(read_image(data).decoded().getpixel((1, 1)), colour, atol=2)


def test_a_changed_image_is_changed_data_and_a_moved_one_is_not(model, tmp_path):
    def fingerprint(name, picture):
        picture.save(tmp_path / name)
        return opened(model, written(tmp_path, chat("What?") | {"image": name})).fingerprint

    assert (
        fingerprint("a.png", PICTURE)
        == fingerprint("b.png", PICTURE)
        != fingerprint("a.png", seeing.picture(40, 24, 1))
    )


@pytest.mark.parametrize("train_on", ["all", "everything"])
def test_a_cut_leaves_every_image_whole(model, train_on):
    row = chat(f"{'a' * 40}<image>{'b' * 40}<image>{'c' * 40}") | {"images": [PICTURE, PICTURE]}
    for length in range(84, 190, 15):
        (example,) = opened(model, [row], max_length=length, train_on=train_on).whole
        slots = [index for each in example.trunk.images for index in range(each.start, each.stop)]
        assert len(example) <= length and len(slots) == 30 and not example.trunk.trained[slots].any()
        assert slots == np.flatnonzero(example.trunk.tokens == seeing.IMAGE).tolist()


_OWN = {
    "qwen3_vl": ("Qwen3VLProcessor", {"video_processor": None}),
    "gemma3": ("Gemma3Processor", {"image_seq_length": 4}),
    "gemma4": ("Gemma4Processor", {"video_processor": None, "feature_extractor": None}),
    "idefics3": ("Idefics3Processor", {"image_seq_len": 4}),
    "mistral3": ("PixtralProcessor", {"patch_size": 14, "spatial_merge_size": 2, "image_token": "<image>"}),
}


@pytest.mark.parametrize("kind", _OWN)
def test_the_tokens_are_those_of_the_models_own_processor(kind, tmp_path):
    if kind == "mistral3" or (kind == "gemma4" and transformers.__version__.startswith("5.17.")):
        pytest.importorskip("torchvision")
    sizes = np.random.default_rng(0).integers(29, 130, (12, 2)).tolist()
    rows = [chat("Is <image> a cat?") | {"image": seeing.picture(*size)} for size in sizes]
    data, (name, options) = opened(str(seeing.save(kind, tmp_path)), rows), _OWN[kind]
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    names |= {"audio_token": "<row_1_col_1>", "boa_token": "<boi>", "eoa_token": "<eoi>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens=names)
    # The processor of videos needs torchvision, and is not used.
    builder = type(name, (getattr(transformers, name),), {"check_argument_for_proper_class": lambda *_: None})
    own = builder(image_processor=data.images.processor._processor, tokenizer=tokenizer, **options)
    parts = [{"type": "text", "text": "Is "}, {"type": "image"}, {"type": "text", "text": " a cat?"}]
    text = tokenizer.apply_chat_template(chat(parts)["messages"], tokenize=False).rstrip()
    for row, example in zip(rows, data.whole, strict=True):
        assert example.trunk.tokens.tolist() == list(own(images=[row["image"]], text=text)["input_ids"][0])


def test_max_image_size_limits_the_longer_side(model):
    sizes = np.random.default_rng(0).integers(4, 200, (20, 2)).tolist()
    rows = [chat("What?") | {"image": seeing.picture(*size)} for size in sizes]
    data = opened(model, rows, max_image_size=24)
    for (width, height), example in zip(sizes, data.whole, strict=True):
        (placed,) = example.trunk.images
        _, high, wide = 4 * data.images.processor.inputs([placed.image])["image_grid_thw"][0]
        assert max(high, wide) <= 24 and high * wide == 64 * (placed.stop - placed.start)
        assert (wide - high) * (width - height) >= 0


def test_memory_does_not_grow_with_the_number_of_images(model, tmp_path):
    data, peaks = file_of(seeing.picture(150, 150)), []
    for count in (1, 110, 330):  # The first warms up.
        rows = datasets.Dataset.from_list([{"question": "What?", "answer": "A cat.", "image": data}] * count)
        rows.to_parquet(tmp_path / "rows.parquet")
        tracemalloc.start()
        opened(model, str(tmp_path / "rows.parquet"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.1 * 220 * len(data)
