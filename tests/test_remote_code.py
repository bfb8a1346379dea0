"""The code that a checkpoint carries is generated from the package."""

import ast
import shutil
import sys
from pathlib import Path

import ehrbert
from ehrbert.storage.remote_code import MODEL_MODULE, flat_code

RELEASED = Path(__file__).parent / "data" / "release-0.2.0" / "model"
INSTALLED_WITHOUT_US = {
    "numpy",
    "pandas",
    "pyarrow",
    "torch",
    "transformers",
    "tokenizers",
    "safetensors",
    "huggingface_hub",
}


def test_carried_modules_import_only_each_other_and_what_comes_with_transformers():
    """An import of the package in any form but `from ehrbert.a.b import` would not be rewritten."""
    files, imported = flat_code(MODEL_MODULE), set()
    for text in files.values():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert f"{node.module}.py" in files
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
            elif isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
    assert imported - sys.stdlib_module_names == INSTALLED_WITHOUT_US


def test_saving_over_a_released_checkpoint_removes_its_code_and_nothing_else(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "model")
    (folder / "notes_ehrbert.py").write_text("mine")
    ehrbert.EHRBertModel.from_pretrained(folder).save_pretrained(folder)
    assert {path.name for path in folder.glob("*.py")} == {*flat_code(MODEL_MODULE), "notes_ehrbert.py"}


def test_a_processor_that_is_saved_alone_or_last_writes_flat_code(run, tmp_path):
    processor = ehrbert.EHRBertProcessor.from_pretrained(run / "model")
    processor.save_pretrained(tmp_path)
    assert (tmp_path / "processing_ehrbert.py").exists()
    for path in tmp_path.glob("*.py"):
        assert path.read_bytes() == (run / "model" / path.name).read_bytes()
