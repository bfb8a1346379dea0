"""Push and pull with the real client. One process has the package, and one cannot import it."""

import json
import shutil

import pandas as pd
import pytest
from huggingface_hub import ModelCard

import ehrbert
from ehrbert.readers import read
from tests.hub import serving

WITH_PACKAGE = """
import json, sys
import transformers  # before ehrbert; the other tests import it after
import ehrbert, pandas as pd
from ehrbert.checkpoint import load_checkpoint
from ehrbert.cli import build_app
from transformers import AutoModel, AutoProcessor, pipeline

events, seen = pd.read_parquet("events.parquet"), {}
build_app()(["push", "local", "lab/heart"], standalone_mode=False)
first = ehrbert.push("local", "lab/open", public=True)
model, processor = load_checkpoint("lab/heart")
processor.calibration["sbp"]["shift"] = 1.0
model.push_to_hub("lab/heart", revision="shifted")
model.push_to_hub("lab/open", private=False)
pipeline("ehr-forecast", model="local").push_to_hub("lab/piped")
AutoModel.from_pretrained("lab/heart").save_pretrained("encoder", push_to_hub=True, repo_id="lab/encoder")
AutoModel.from_pretrained("lab/heart").push_to_hub("lab/shards", max_shard_size="1MB")
AutoProcessor.from_pretrained("lab/heart").push_to_hub("lab/processor")
for name, repo, revision in [
    ("main", "lab/heart", None), ("branch", "lab/heart", "shifted"), ("commit", "lab/open", first),
    ("latest", "lab/open", None), ("encoder", "lab/encoder", None), ("shards", "lab/shards", None),
]:
    ehrbert.predict(repo, events, revision=revision).to_parquet(f"{name}.parquet")
pipeline("ehr-forecast", model="lab/heart", revision="shifted")(events).to_parquet("piped.parquet")
for name, call in {
    "public": lambda: ehrbert.push("local", "lab/open"),
    "repository": lambda: ehrbert.predict("lab/nothing", events),
    "revision": lambda: ehrbert.predict("lab/heart", events, revision="nothing"),
}.items():
    try:
        call()
    except ehrbert.EHRBertError as error:
        seen[name] = str(error)
seen["remote"] = [name for name in sys.modules if name.startswith("transformers_modules")]
print(json.dumps(seen))
"""

WITHOUT_PACKAGE = """
import json, sys
for name in ("ehrbert", "duckdb", "ibis", "meds", "datasets", "accelerate", "sklearn", "scipy", "matplotlib"):
    sys.modules[name] = None  # importing it now fails
import pandas as pd, transformers

events, seen = pd.read_parquet("events.parquet"), {}
for name in ("Config", "Model", "ModelForMaskedLM", "ModelForSequenceClassification", "Tokenizer", "Processor"):
    seen[name] = getattr(transformers, "Auto" + name).from_pretrained("local", trust_remote_code=True)
embeddings = seen["Model"](**seen["Processor"](events)).pooler_output
seen["Model"].save_pretrained("again")
auto = transformers.AutoModelForSequenceClassification
labelled = auto.from_pretrained("local", trust_remote_code=True, num_labels=3)
labelled.classifier.bias.data += 1
labelled.save_pretrained("classifier")
seen["classifier"] = auto.from_pretrained("classifier", trust_remote_code=True)
pipe = transformers.pipeline("ehr-forecast", model="lab/heart", trust_remote_code=True)
pipe(events).to_parquet("remote.parquet")
pipe.save_pretrained("again_piped")
transformers.pipeline(model="again_piped", trust_remote_code=True)(events).to_parquet("remote_again.parquet")
seen = {name: type(found).__name__ for name, found in seen.items()} | {"shape": list(embeddings.shape)}
try:
    pipe(pd.DataFrame({"person_id": 1, "age": 40, "code": "hdl", "value": [1.0], "unit": "furlong"}))
except ValueError as error:
    seen["unit"] = str(error)
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def folder(run, export, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    shutil.copytree(run / "model", folder / "local")
    for name in ("predictions.csv", "training_args.bin", "train.log", "people.json", "notes_ehrbert.py"):
        (folder / "local" / name).write_text("private")
    events = read(export).events()
    events[events["subject_id"] <= 12].to_parquet(folder / "events.parquet")
    return folder


@pytest.fixture(scope="module")
def hub(folder):
    with serving(folder / "home") as hub:
        yield hub


@pytest.fixture(scope="module")
def pushed(hub, folder):
    return json.loads(hub.python("-c", WITH_PACKAGE, cwd=folder).splitlines()[-1])


@pytest.fixture(scope="module")
def remote(hub, folder, pushed):
    return json.loads(hub.python("-c", WITHOUT_PACKAGE, cwd=folder).splitlines()[-1])


@pytest.fixture(scope="module")
def expected(run, folder):
    return ehrbert.predict(run / "model", pd.read_parquet(folder / "events.parquet"))


def assert_same(folder, name, expected):
    pd.testing.assert_frame_equal(pd.read_parquet(folder / f"{name}.parquet"), expected, check_dtype=False, atol=1e-3)


@pytest.mark.parametrize("repo", ["lab/heart", "lab/piped", "lab/encoder"])
def test_a_push_holds_the_whole_checkpoint_and_nothing_else(hub, pushed, run, repo):
    files = hub.files(repo)
    assert set(files) == {path.name for path in (run / "model").iterdir()}
    assert {name.rpartition(".")[2] for name in files} == {"json", "safetensors", "py", "md"}
    assert files["README.md"] == (run / "model" / "README.md").read_bytes()
    assert ModelCard(files["README.md"].decode()).data.library_name == "transformers"


def test_it_is_private_unless_asked(hub, pushed):
    assert [name for name, repo in hub.repos.items() if not repo["private"]] == ["lab/open"]
    assert "lab/open: is public" in pushed["public"]


def test_pulling_by_id_follows_revisions(pushed, folder, expected):
    for name in ("main", "commit", "encoder", "shards"):
        assert_same(folder, name, expected)
    shifted, is_sbp = pd.read_parquet(folder / "branch.parquet"), expected["target"] == "sbp"
    assert (shifted["forecast"] - expected["forecast"])[is_sbp].min() > 5
    for name in ("latest", "piped"):
        assert_same(folder, name, shifted)


def test_what_the_hub_lacks_is_named(pushed):
    assert pushed["repository"].startswith("lab/nothing: is no folder, and could not be fetched")
    assert "nothing is not a valid git identifier" in pushed["revision"]


def test_the_package_runs_no_code_from_the_hub(pushed):
    assert pushed["remote"] == []


def test_auto_classes_load_without_the_package(remote, run):
    assert [remote[name] for name in ("Config", "Model", "ModelForMaskedLM", "ModelForSequenceClassification")] == [
        "EHRBertConfig",
        "EHRBertModel",
        "EHRBertForMaskedLM",
        "EHRBertForMultiTargetRegression",
    ]
    assert remote["classifier"] == "EHRBertForSequenceClassification"
    assert remote["Processor"] == "EHRBertProcessor"
    assert remote["shape"] == [12, json.loads((run / "model" / "config.json").read_text())["hidden_size"]]


def test_the_pipeline_works_without_the_package(remote, folder, expected):
    assert_same(folder, "remote", expected)
    assert_same(folder, "remote_again", expected)
    assert "hdl in furlong cannot be converted" in remote["unit"]


@pytest.mark.parametrize("name", ["again", "again_piped"])
def test_a_save_without_the_package_is_whole(remote, folder, run, expected, name):
    assert {path.name for path in (folder / name).iterdir()} == {path.name for path in (run / "model").iterdir()}
    pd.testing.assert_frame_equal(ehrbert.predict(folder / name, pd.read_parquet(folder / "events.parquet")), expected)
