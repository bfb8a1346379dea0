import html
import re
import socket
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import ehrbert
from ehrbert.readers import read
from tests.hub import serving

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def done(export, tmp_path_factory):
    """Pre-train in one process, and go on from there on two ranks. The hub, the folder, and what was printed."""
    folder = tmp_path_factory.mktemp("examples")
    events = read(export).events()
    events[~events["code"].str.startswith("LOINC") | (events["code"] == "LOINC/8480-6")].to_parquet(
        folder / "e.parquet"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    first = "--data e.parquet --max_steps 2 --output_dir mlm --config_overrides hidden_size=32,num_hidden_layers=1"
    second = "--data e.parquet --max_steps 2 --output_dir mtr --model_name_or_path mlm --learning_rate 0"
    pd.DataFrame({"person_id": range(1, 501), "index_date": "2016-01-01"}).to_csv(folder / "index.csv", index=False)
    second += f" --max_age 45 --cohort {folder / 'index.csv'} --min_cell 0"
    pushing = "--push_to_hub --hub_model_id lab/heart --save_strategy steps --save_steps 1"
    with serving(folder / "home") as hub:
        hub.python(EXAMPLES / "run_mlm.py", *first.split(), cwd=folder)
        printed = hub.python(*launch.split(), EXAMPLES / "run_mtr.py", *second.split(), *pushing.split(), cwd=folder)
        yield hub, folder, printed


def test_two_ranks_share_one_preparation(done):
    printed = done[2]
    assert "with a world size of 2" in printed
    assert printed.count("people in the index file") == 1


def test_regression_goes_on_from_the_pretrained_weights(done):
    before, after = (load_file(done[1] / name / "model.safetensors") for name in ("mlm", "mtr"))
    old, new = (AutoTokenizer.from_pretrained(done[1] / name).get_vocab() for name in ("mlm", "mtr"))
    moved = [new[token] for token in sorted(old, key=old.get)]  # another cohort orders the vocabulary otherwise
    after = {name: after[name][moved] if len(before[name]) == len(old) else after[name] for name in before}
    torch.testing.assert_close(after, before)


def test_the_output_folder_is_a_checkpoint_with_scores(done):
    folder = done[1]
    assert ehrbert.predict(folder / "mtr", folder / "e.parquet")["forecast"].count() > 500
    assert {"ehrbert", "last_value"} <= set(pd.read_csv(folder / "mtr" / "metrics.csv")["model"])


def test_the_cohort_options_and_the_overrides_are_followed(done):
    config = ehrbert.EHRBertConfig.from_pretrained(done[1] / "mtr")
    assert (config.hidden_size, config.num_hidden_layers) == (32, 1)
    flow = pd.read_csv(done[1] / "mtr" / "cohort.csv").set_index("step")["people"]
    assert flow["in the index file"] == 500 and "with an age under 45 at the cut-off" in flow
    assert "Counts are exact" in (done[1] / "mtr" / "README.md").read_text("utf-8")


def test_the_report_gives_the_command_that_was_run(done):
    command = html.unescape(re.search("<pre>(.*)</pre>", (done[1] / "mtr" / "report.html").read_text())[1])
    assert command == (
        "accelerate launch --multi_gpu --num_processes 2 examples/run_mtr.py --data e.parquet --max_steps 2 "
        "--model_name_or_path mlm --learning_rate 0 --max_age 45 --cohort index.csv --min_cell 0 "
        "--save_strategy steps --save_steps 1 --output_dir DIR"
    )


def test_no_patient_data_is_left_and_only_the_checkpoint_is_pushed(done):
    hub, folder, _ = done
    assert {path.name for path in folder.iterdir()} <= {"e.parquet", "index.csv", "mlm", "mtr", "home"}
    assert not [
        path for path in folder.glob("*/**/*") if path.suffix in (".parquet", ".arrow") or "_work" in path.parts
    ]
    assert hub.repos["lab/heart"]["private"]
    assert set(hub.files("lab/heart")) == {path.name for path in (folder / "mlm").glob("[!.]*")}
    for name in ("README.md", "processor_config.json", "config.json"):
        assert hub.files("lab/heart")[name] == (folder / "mtr" / name).read_bytes()
