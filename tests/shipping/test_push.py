"""`export --push`, with the hub's own client against a mock on loopback."""

import json

import mock_hub
import pytest
import runs
from huggingface_hub import HfApi

from snugtune import InputError, SnugtuneError, cli
from snugtune.model.export import Merged
from snugtune.shipping import upload


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with mock_hub.serving(monkeypatch, tmp_path_factory.mktemp("cache")) as server:
        assert HfApi().endpoint == f"http://127.0.0.1:{server.server_port}"
        server.tokens = {"hf_write": "write", "hf_read": "read", "hf_fine": "fineGrained"}
        monkeypatch.setenv("HF_TOKEN", "hf_write")
        yield server


def files(hub, repo):
    return hub.revisions[repo]["main"][1]


def test_an_upload_is_private_and_holds_only_the_export(run, hub, tmp_path, capsys):
    run.export(tmp_path, check=False)
    runs.put(tmp_path, "customers.csv")
    assert cli.run(["export", str(run.path), "--out", str(tmp_path), "--overwrite", "--push", "bot", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["url"].endswith("/ann/bot") and result["private"] and hub.private == {"ann/bot"}
    own = {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.name != "customers.csv"}
    assert files(hub, "ann/bot") == own | {".gitattributes": b""} and "model.safetensors" in own
    assert hub.requests.count("commit") == 1


def test_a_public_model_is_made_only_when_asked_for(run, hub, tmp_path):
    result = run.export(tmp_path, push="team/bot", public=True, check=False)
    assert not result["private"] and not hub.private and "config.json" in files(hub, "team/bot")


@pytest.mark.parametrize(
    ("token", "options", "message"),
    [
        (None, {}, "needs a token"),
        ("hf_expired", {}, "refuses your token"),
        ("hf_read", {}, "may only read"),
        ("hf_write", {"push": "a/b/c"}, "not a name for the hub"),
        ("hf_write", {"push": ""}, "not a name for the hub"),
        ("hf_write", {"push": "bob/bot"}, 'cannot make a model under "bob"'),
        ("hf_fine", {"push": "bob/bot"}, "refuses your token"),
        ("hf_write", {"push": "bob/secret"}, "refuses your token"),
        ("hf_write", {"push": "ann/open", "overwrite": True}, "is public. Pass --public"),
        ("hf_write", {"push": "ann/empty", "public": True}, "is private"),
        ("hf_write", {"push": "ann/other", "overwrite": True}, "README.md in ann/other is in the way"),
    ],
)
def test_a_refusal_comes_before_the_export(run, hub, tmp_path, monkeypatch, no_merging, token, options, message):
    monkeypatch.setattr(upload, "get_token", lambda: token)
    for repo in ("ann/open", "ann/empty", "bob/secret"):
        hub.commit(repo, {})
    hub.commit("ann/other", {"README.md": b"mine"})
    hub.private |= {"ann/empty", "ann/other", "bob/secret"}
    with pytest.raises(InputError, match=message) as refusal:
        run.export(tmp_path / "out", **{"push": "ann/bot", "check": False} | options)
    assert len(hub.revisions) == 4 and not any(tmp_path.iterdir()) and "hf_" not in str(refusal.value)


def test_overwriting_replaces_only_the_earlier_export(run, hub, llama_cpp, tmp_path):
    options = {"push": "ann/bot", "check": False}
    run.export(tmp_path / "a", **options)
    hub.commit("ann/bot", files(hub, "ann/bot") | {"LICENSE": b"mine"})
    with pytest.raises(InputError, match="ann/bot already holds a model"):
        run.export(tmp_path / "b", **options)
    run.export(tmp_path / "b", format="gguf", llama_cpp=llama_cpp, overwrite=True, **options)
    ours = {"Modelfile", "README.md", "model-F32.gguf", "snugtune-files.json"}
    assert set(files(hub, "ann/bot")) == {".gitattributes", "LICENSE", *ours}
    hub.commit("ann/bot", files(hub, "ann/bot") | {"README.md": b"edited"})
    with pytest.raises(InputError, match=r"README\.md in ann/bot has changed"):
        run.export(tmp_path / "c", overwrite=True, **options)


def test_a_failed_upload_keeps_the_export_and_can_be_repeated(run, hub, tmp_path):
    hub.faults["commit"] = iter([400])
    with pytest.raises(SnugtuneError, match="was not uploaded"):
        run.export(tmp_path, push="ann/bot", check=False)
    assert (tmp_path / "model.safetensors").is_file() and set(files(hub, "ann/bot")) == {".gitattributes"}
    run.export(tmp_path, push="ann/bot", check=False, overwrite=True)
    assert "model.safetensors" in files(hub, "ann/bot")


def test_a_model_that_became_public_during_the_export_gets_nothing(run, hub, tmp_path, monkeypatch):
    write = Merged.write
    monkeypatch.setattr(Merged, "write", lambda *given: (hub.private.clear(), write(*given)))
    with pytest.raises(SnugtuneError, match="is public"):
        run.export(tmp_path, push="ann/bot", check=False)
    assert "preupload" not in hub.requests
