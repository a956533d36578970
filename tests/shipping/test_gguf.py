"""`export --format gguf`: around a stand-in for llama.cpp's processes, and with the real ones if they are here."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import converter_stand_in
import pytest
import runs
import seeing
import transformers

import snugtune
from snugtune import InputError, SnugtuneError, cli
from snugtune.api import shipping
from snugtune.shipping import release

EXAMPLES = Path(__file__).parents[2] / "examples"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("options", "kind", "outtype", "quantized"),
    [
        ([], "F32", "f32", None),
        (["--quantize", "Q8_0", "--no-check"], "Q8_0", "q8_0", None),
        (["--quantize", "q4_k_m", "--dtype", "bfloat16", "--no-check"], "Q4_K_M", "bf16", "Q4_K_M"),
    ],
)
def test_the_folder_gets_a_file_and_a_modelfile(run, llama_cpp, tmp_path, capsys, options, kind, outtype, quantized):
    out = tmp_path / '-my "bot"; $(x) {ftype}\nSYSTEM y'
    command = ["export", str(run.path), "--out", str(out), "--format", "gguf", "--llama-cpp", str(llama_cpp), "--json"]
    assert cli.run(command + options) == 0
    result, file = json.loads(capsys.readouterr().out), out / f"model-{kind}.gguf"
    assert names(tmp_path) == [out.name]
    assert names(out) == ["Modelfile", "README.md", file.name, "snugtune-files.json"]
    assert (result["file"], result["type"], result["bytes"]) == (str(file), kind, file.stat().st_size)
    assert ("merged_loss" in result) == ("--no-check" not in options)
    seen = json.loads(file.read_text())
    assert seen["options"] == ["--outtype", outtype, f"--model-name={out.name}"]
    assert seen.get("quantized") == quantized
    assert {"model.safetensors", "tokenizer.json", "chat_template.jinja"} <= set(seen["files"])
    modelfile = (out / "Modelfile").read_text()
    assert f"\nFROM ./{file.name}\n" in modelfile and '\nPARAMETER stop "<|im_end|>"\n' in modelfile
    assert "bot" not in modelfile and f"llama-server -m {file.name} --jinja\n" in (out / "README.md").read_text()


def test_a_run_on_images_gets_its_tower_too(llama_cpp, tmp_path):
    base, out = seeing.save("gemma3", tmp_path / "base"), tmp_path / "out"
    run = snugtune.train(model=str(base), data=seeing.rows(), max_steps=1, eval_fraction=0, out=str(tmp_path / "run"))
    result = run.export(out, format="gguf", llama_cpp=llama_cpp, check=False)
    seen = json.loads(Path(result["tower_file"]).read_text())
    assert "--mmproj" in seen["options"] and "preprocessor_config.json" in seen["files"]
    assert "--mmproj mmproj.gguf" in (out / "README.md").read_text()


def test_the_converter_gets_every_added_token_and_no_code(tiny_model, llama_cpp, tmp_path):
    base = Path(shutil.copytree(tiny_model(), tmp_path / "base"))
    runs.put(base, "tokenization_own.py", "tokenizer.model")
    for name in ("config.json", "tokenizer_config.json"):
        pointer = {"auto_map": {"AutoProcessor": "tokenization_own.Own"}}
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | pointer))
    own = runs.train(base, tmp_path, max_steps=1, eval_fraction=0, add_tokens=["<sku>"])
    seen = json.loads(Path(own.export(tmp_path / "out", format="gguf", llama_cpp=llama_cpp)["file"]).read_text())
    assert "tokenizer.model" in seen["files"] and "tokenization_own.py" not in seen["files"]
    assert "auto_map" not in json.dumps(seen["configs"]) and seen["offline"] == "1"
    assert seen["configs"]["tokenizer_config.json"]["added_tokens_decoder"]["261"]["content"] == "<sku>"
    assert (base / "tokenization_own.py").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "ggml"}, 'format cannot be "ggml"'),
        ({"quantize": "q4km"}, 'Did you mean "q4_k_m"'),
        ({"format": "safetensors", "quantize": "q8_0"}, "Add --format gguf"),
        ({"public": True}, "Add --push"),
        ({"llama_cpp": "nowhere"}, "no convert_hf_to_gguf.py in nowhere"),
        ({"llama_cpp": None}, "Pass --fetch-converter"),
        ({"quantize": "q4_k_m"}, "needs the program llama-quantize"),
    ],
)
def test_what_is_missing_is_told_first(run, tmp_path, monkeypatch, no_merging, options, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    options = {"format": "gguf", "llama_cpp": converter_stand_in.install(tmp_path / "clone")} | options
    with pytest.raises(InputError, match=message):
        run.export(tmp_path / "out", **options)
    assert names(tmp_path) == ["clone"]


def test_a_classifier_is_refused(tiny_model, llama_cpp, tmp_path, no_merging):
    classifier = runs.train(tiny_model(), tmp_path, "classify", max_steps=1, eval_fraction=0)
    with pytest.raises(InputError, match="writes no text"):
        classifier.export(tmp_path / "out", format="gguf", llama_cpp=llama_cpp)


def test_a_disk_without_room_for_both_copies_is_told_first(run, llama_cpp, tmp_path, monkeypatch, no_merging):
    size = (Path(run._trained.job.model) / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size * 3 // 2))
    with pytest.raises(InputError, match="and its GGUF file take up to"):
        run.export(tmp_path / "out", format="gguf", llama_cpp=llama_cpp)


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ("ModuleNotFoundError: No module named 'sentencepiece'", "pip install sentencepiece"),
        ("ERROR:hf-to-gguf:Model ToyForCausalLM is not supported", "does not know the architecture ToyForCausalLM"),
        ("NotImplementedError: BPE pre-tokenizer was not recognized - update it", "this model's tokenizer"),
    ],
)
def test_a_large_model_is_tried_before_it_is_merged(run, llama_cpp, tmp_path, monkeypatch, no_merging, said, message):
    monkeypatch.setattr(shipping, "TRIED_FROM", 0)
    (llama_cpp / "fail").write_text(said)
    with pytest.raises(InputError, match=message):
        run.export(tmp_path / "out", format="gguf", llama_cpp=llama_cpp, check=False)
    assert names(tmp_path) == []


def test_only_an_untouched_export_is_replaced_and_only_by_a_whole_one(run, llama_cpp, tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "TRIED_FROM", 0)
    out, options = tmp_path / "out", {"format": "gguf", "llama_cpp": llama_cpp, "check": False}
    run.export(out, **options)
    runs.put(out, "mine.gguf")
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(InputError, match="already holds a model"):
        run.export(out, **options)
    monkeypatch.undo()
    (llama_cpp / "fail").write_text("ValueError: Can not map tensor 'x'")
    with pytest.raises(SnugtuneError, match=r"failed with status 1, so nothing was exported.*\n.*Can not map"):
        run.export(out, overwrite=True, **options)
    assert {path: path.read_bytes() for path in out.iterdir()} == before and names(tmp_path) == ["out"]
    (llama_cpp / "fail").unlink()
    run.export(out, overwrite=True, quantize="q8_0", **options)
    assert sorted(path.name for path in out.glob("*.gguf")) == ["mine.gguf", "model-Q8_0.gguf"]
    runs.put(out, "Modelfile")
    with pytest.raises(InputError, match="Modelfile has changed"):
        run.export(out, overwrite=True, **options)


@pytest.fixture
def pinned(tmp_path, monkeypatch):
    """A release in a local repository, with files that must not be unpacked and a later commit, and an empty cache."""
    repository = tmp_path / "repository"
    (repository / "conversion").mkdir(parents=True)
    for name in ("convert_hf_to_gguf.py", "a.cpp"):
        shutil.copy(converter_stand_in.__file__, repository / name)
    (repository / "conversion/link").symlink_to(tmp_path)

    def git(*words):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", "-C", repository, *author, *words], text=True).strip()

    for words in (("init", "-q"), ("add", "."), ("commit", "-qm", "pinned")):
        git(*words)
    monkeypatch.setattr(release, "PINNED", release.Release("c", git("rev-parse", "HEAD"), repository.as_uri()))
    (repository / "convert_hf_to_gguf.py").write_text("raise SystemExit('A later commit was run.')")
    git("commit", "-qam", "later")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return repository


def test_the_converter_is_fetched_only_on_a_yes_and_only_once(run, pinned, tmp_path, monkeypatch):
    def export(typed, terminal):
        monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: terminal, readline=lambda: typed))
        options = ["--out", str(tmp_path / "out"), "--format", "gguf", "--no-check", "--overwrite"]
        return cli.run(["export", str(run.path), *options])

    assert (export("y\n", False), export("\n", True)) == (2, 2)
    assert names(tmp_path) == [pinned.name]
    assert export("y\n", True) == 0
    unpacked = [path for path in (tmp_path / "cache").rglob("*") if path.is_symlink() or not path.is_dir()]
    assert unpacked == [tmp_path / "cache/snugtune/llama.cpp/c/convert_hf_to_gguf.py"]
    shutil.rmtree(pinned)
    assert export("", False) == 0


def test_a_repository_without_the_commit_leaves_nothing_in_the_cache(run, pinned, tmp_path, no_merging, monkeypatch):
    monkeypatch.setattr(release, "PINNED", release.Release("c", "1" * 40, pinned.as_uri()))
    with pytest.raises(InputError, match="could not be fetched"):
        run.export(tmp_path / "out", format="gguf", fetch_converter=True)
    assert names(tmp_path / "cache/snugtune/llama.cpp") == []


@pytest.fixture
def real_llama_cpp():
    if not (os.environ.get("LLAMA_CPP") and shutil.which("llama-server")):
        pytest.skip("needs a clone of llama.cpp in LLAMA_CPP, and its programs on the PATH")
    return os.environ["LLAMA_CPP"]


@contextmanager
def llama_server(file):
    """Yields a function that posts to llama.cpp's server, which runs on loopback for this file."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(path, **body):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", path, json.dumps(body))
            return json.load(connection.getresponse())

    options = ["--jinja", "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "1024"]
    with subprocess.Popen(["llama-server", "-m", file, *options]) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    if "tokens" in post("/tokenize", content="a"):
                        break
                time.sleep(0.2)
            yield post
        finally:
            server.terminate()


@pytest.mark.exhaustive
def test_llama_cpp_gives_predicts_answer(real_llama_cpp, tmp_path):
    tuned = snugtune.train(EXAMPLES / "quickstart.yaml", out=tmp_path / "run", max_steps=12, eval_fraction=0)
    chat = [{"role": "user", "content": "Three small mochas to go, please."}]
    expected = tuned.predict(chat, dtype="float32")["text"]
    assert "drink" in json.loads(expected)
    for quantize in (None, "q6_k"):
        options = {"format": "gguf", "dtype": "float32", "quantize": quantize, "llama_cpp": real_llama_cpp}
        with llama_server(tuned.export(tmp_path / str(quantize), **options)["file"]) as post:
            answer = post("/v1/chat/completions", messages=chat, temperature=0, max_tokens=48)["choices"][0]
        assert (answer["message"]["content"], answer["finish_reason"]) == (expected, "stop")


@pytest.mark.exhaustive
def test_llama_cpp_makes_the_trained_tokens_of_tool_calls_and_new_words(real_llama_cpp, tiny_model, tmp_path):
    """The model is a random Qwen3, with a tokenizer that the converter knows and a template that has no tools."""
    base = shutil.copytree(tiny_model("qwen3", vocab_size=49152), tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(base)
    function = {"name": "stock", "description": "Counts.", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "call00001", "type": "function", "function": {"name": "stock", "arguments": '{"of":["thé",2]}'}}
    chat = [
        {"role": "user", "content": "Any <sku> left?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "4", "tool_call_id": "call00001"},
    ]
    tools = [{"type": "function", "function": function}]
    rows = [{"messages": [*chat, {"role": "assistant", "content": "Four."}], "tools": tools}]
    tuned = snugtune.train(model=base, data=rows, out=tmp_path / "run", add_tokens=["<sku>"], eval_fraction=0)
    tuned.export(tmp_path / "plain")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plain")
    expected = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True)["input_ids"]
    with llama_server(tuned.export(tmp_path / "gguf", format="gguf", llama_cpp=real_llama_cpp)["file"]) as post:
        prompt = post("/apply-template", messages=chat, tools=tools)["prompt"]
        assert post("/tokenize", content=prompt, add_special=True)["tokens"] == expected
    assert 49152 in expected


@pytest.mark.exhaustive
def test_the_real_converters_refusal_is_understood(run, real_llama_cpp, tmp_path, monkeypatch, no_merging):
    monkeypatch.setattr(shipping, "TRIED_FROM", 0)
    with pytest.raises(InputError, match="does not know this model's tokenizer"):
        run.export(tmp_path / "out", format="gguf", llama_cpp=real_llama_cpp)
