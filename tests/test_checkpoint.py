import json
import shutil
import socket
import subprocess
import sys
import warnings

import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ehrbert
from ehrbert import EHRBertError, checkpoint
from ehrbert.checkpoint import load_checkpoint

EVENTS = pd.DataFrame({"person_id": ["a", "a", "b"], "age": [30, 32, 35], "code": "sbp", "value": [120, 131, 140]})
AUTO = {
    "AutoConfig": "EHRBertConfig",
    "AutoModel": "EHRBertModel",
    "AutoModelForSequenceClassification": "EHRBertForMultiTargetRegression",
    "AutoProcessor": "EHRBertProcessor",
}


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run / "model", tmp_path / "copy")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors")


def without(prefix):
    return lambda weights: {name: value for name, value in weights.items() if not name.startswith(prefix)}


@pytest.mark.parametrize("auto", AUTO)
def test_auto_classes_need_no_trust_flag(run, auto):
    assert type(getattr(transformers, auto).from_pretrained(run / "model")) is getattr(ehrbert, AUTO[auto])


def test_the_tokenizer_keeps_codes_with_spaces_and_slashes(run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    token = next(token for token in tokenizer.get_vocab() if " " in token and "/" in token)
    assert tokenizer.tokenize(token) == [token]


def test_registration_waits_for_a_file_of_the_model_that_imports_transformers(run):
    code = (
        "import sys, ehrbert.model.configuration_ehrbert; from transformers import pipeline;"
        "print(type(pipeline('ehr-forecast', model=sys.argv[1]).model).__module__)"
    )
    done = subprocess.run([sys.executable, "-c", code, run / "model"], capture_output=True, text=True)
    assert done.stdout == "ehrbert.model.modeling_ehrbert\n", done.stderr


def test_the_pretrained_head_is_stored_with_a_fine_tuned_model(tmp_path):
    shape = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 20, "targets": ["sbp"]}
    pretrained = ehrbert.EHRBertForMaskedLM(ehrbert.EHRBertConfig(**shape))
    model = ehrbert.EHRBertForMultiTargetRegression(ehrbert.EHRBertConfig(**shape))
    model.keep_mlm_head(pretrained.state_dict())
    model.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.mlm_transform.state_dict(), pretrained.mlm_transform.state_dict())
    assert loaded.mlm_decoder.weight is loaded.get_input_embeddings().weight


def test_a_head_that_was_never_stored_is_announced_and_not_saved_as_trained(copy, tmp_path):
    edit_weights(copy, without("mlm_"))
    with pytest.warns(UserWarning, match="RANDOM"):
        model = transformers.AutoModelForMaskedLM.from_pretrained(copy)
    assert all(weight.isfinite().all() for weight in model.parameters())
    model.save_pretrained(tmp_path / "again")
    with pytest.warns(UserWarning, match="RANDOM"):
        transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "again")


@pytest.mark.parametrize("prefix", ["ehrbert.pooler.output.bias", "head.", "head.future.bias"])
def test_missing_weights_are_refused(copy, prefix):
    edit_weights(copy, without(prefix))
    with pytest.raises(EHRBertError, match=f"model.safetensors: lacks the weights {prefix}"):
        load_checkpoint(copy)
    with pytest.raises(ValueError, match="lacks the weights"):
        transformers.AutoModelForSequenceClassification.from_pretrained(copy)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "processor_config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_file_that_is_cut_short_or_missing_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    with pytest.raises(EHRBertError, match=f"copy/{name}: is damaged"):
        load_checkpoint(copy)
    (copy / name).unlink()
    with pytest.raises(EHRBertError, match=f"copy/{name}: is missing"):
        load_checkpoint(copy)


def test_one_flipped_bit_is_noticed(copy):
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-400] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    with pytest.raises(EHRBertError, match="checksum"):
        load_checkpoint(copy)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"format_version": 99, "hidden_size": "new"}, "config.json: has the newer format 99"),
        ("config.json", {"model_type": "bert"}, "describes a 'bert' model"),
        ("config.json", {"intermediate_size": 7}, "model.safetensors: its shapes"),
        ("config.json", {"num_hidden_layers": 1}, "model.safetensors: holds weights"),
        ("processor_config.json", {"targets": []}, "belongs to another model"),
        ("processor_config.json", {"audio_tokenizer": {}}, "processor_config.json: is damaged"),
    ],
)
def test_parts_that_do_not_fit_are_refused(copy, name, change, message):
    edit_json(copy / name, **change)
    with pytest.raises(EHRBertError, match=message):
        load_checkpoint(copy)


@pytest.fixture
def foreign(copy, run, monkeypatch):
    """A checkpoint whose code must not run, and whose config names a pickle and a kernel to download."""
    for path in copy.glob("*.py"):
        path.write_text("raise SystemExit('ran')")
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(load_file(run / "model" / "model.safetensors"), copy / name)
    edit_json(copy / "config.json", transformers_weights="adapter_model.bin", attn_implementation="lab/kernel")
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("a pickle was opened"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("the network was asked"))
    return copy


@pytest.mark.parametrize(
    "load",
    [
        lambda folder: load_checkpoint(folder)[0],
        lambda folder: transformers.pipeline("ehr-forecast", model=str(folder)).model,
        lambda folder: transformers.AutoModelForSequenceClassification.from_pretrained(folder),
        lambda folder: ehrbert.EHRBertForMultiTargetRegression.from_pretrained(folder),
    ],
    ids=["commands", "pipeline", "auto", "class"],
)
def test_loading_runs_no_code_and_no_pickle_of_the_checkpoint(foreign, run, load):
    model = load(foreign)
    assert model.config._attn_implementation != "lab/kernel"
    torch.testing.assert_close(model.cpu().all_weights(), load_file(run / "model" / "model.safetensors"))
    (foreign / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model\.safetensors: is missing"):
        load(foreign)


def test_the_processor_runs_no_code_of_the_checkpoint(foreign):
    assert type(transformers.AutoProcessor.from_pretrained(foreign)) is ehrbert.EHRBertProcessor


def test_an_adapter_is_refused_since_it_would_name_other_files_to_load(copy):
    (copy / "adapter_config.json").write_text("{}")
    with pytest.raises(EHRBertError, match=r"copy/adapter_config\.json: "):
        load_checkpoint(copy)


def test_what_the_caller_asks_for_still_reaches_the_config(run):
    config = transformers.AutoModel.from_pretrained(run / "model", attn_implementation="eager", max_tokens=9).config
    assert (config._attn_implementation, config.max_tokens) == ("eager", 9)


def test_the_auto_classes_refuse_a_newer_format_too(copy):
    edit_json(copy / "config.json", format_version=99)
    with pytest.raises(Exception, match="format 99 is newer"):
        transformers.AutoModel.from_pretrained(copy)


@pytest.mark.parametrize(
    "name", ["run/modle", "rnu/best", "elsewhere/model", "model", "./lab/heart", "/lab/heart", "a/b/c", "lab/heart/"]
)
def test_a_mistyped_folder_is_not_sent_to_the_hub(name, tmp_path, monkeypatch):
    (tmp_path / "run" / "best").mkdir(parents=True)
    (tmp_path / "run" / "best" / "config.json").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoint, "get_token", lambda: None)
    monkeypatch.setattr(checkpoint, "fetch", lambda *args, **kwargs: pytest.fail("the Hub was asked"))
    with pytest.raises(EHRBertError, match="no such folder"):
        load_checkpoint(name)
    assert checkpoint.locate("lab/heart", None) == "lab/heart"
    assert checkpoint.locate("run/heart", "main") == "run/heart"


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForMaskedLM", "AutoModelForSequenceClassification", None])
def test_a_checkpoint_that_is_loaded_and_saved_is_whole(copy, run, tmp_path, auto):
    loaded = getattr(transformers, auto).from_pretrained(copy) if auto else transformers.pipeline(model=str(copy))
    loaded.save_pretrained(copy)
    shutil.rmtree(copy)
    loaded.save_pretrained(again := tmp_path / "again")
    assert {path.name for path in again.iterdir()} == {path.name for path in (run / "model").iterdir()}
    assert (again / "README.md").read_text() == (run / "model" / "README.md").read_text()
    torch.testing.assert_close(load_file(again / "model.safetensors"), load_file(run / "model" / "model.safetensors"))
    pd.testing.assert_frame_equal(ehrbert.predict(again, EVENTS), ehrbert.predict(run / "model", EVENTS))


def test_an_encoder_that_was_trained_further_keeps_no_stale_head_or_scores(run, tmp_path):
    model = transformers.AutoModel.from_pretrained(run / "model")
    model.pooler.output.bias.data += 1
    model.save_pretrained(tmp_path)
    assert "have not been scored" in (tmp_path / "README.md").read_text()
    with pytest.raises(EHRBertError, match="holds no forecasting head"):
        load_checkpoint(tmp_path)
    with pytest.warns(UserWarning, match="RANDOM"), pytest.raises(ValueError, match="holds no forecasting head"):
        transformers.pipeline("ehr-forecast", model=str(tmp_path))


def test_saving_leaves_a_readme_that_is_not_a_card(run, tmp_path):
    (tmp_path / "README.md").write_text("my notes")
    load_checkpoint(run)[0].save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "my notes"
