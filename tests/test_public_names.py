"""What `import ehrbert` gives, and what it leaves alone."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ehrbert

STATE = """
import logging, os, sys, types, warnings
import pandas, pyarrow, sklearn.ensemble, torch, transformers.pipelines, transformers.trainer, datasets
import matplotlib.figure, scipy.stats

def state():
    log = logging.getLogger("ehrbert")
    return [
        list(sys.meta_path), sys.unraisablehook, sys.excepthook, list(torch.serialization._package_registry),
        dict(os.environ), list(warnings.filters), list(log.handlers), log.level, torch.get_num_threads(),
    ]

before, sys.modules["ipykernel"] = state(), types.ModuleType("ipykernel")
import ehrbert
del sys.modules["ipykernel"]
assert state() == before
found = [getattr(ehrbert, name) for name in ehrbert.__all__]
assert state() == before, [(old, new) for old, new in zip(before, state()) if old != new]
"""
HOOK = """
import sys
before = list(sys.meta_path)
import ehrbert
assert "torch" not in sys.modules
import transformers
assert transformers.AutoConfig.for_model("ehrbert")
assert not [finder for finder in sys.meta_path if type(finder).__module__.startswith("ehrbert")]
"""


@pytest.mark.parametrize("code", [STATE, HOOK], ids=["after transformers", "before transformers"])
def test_importing_changes_nothing_but_the_registries(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert not done.returncode, done.stderr


def described(owner, name):
    """Each function that we wrote, with the text that should describe it."""
    if inspect.isfunction(inspect.unwrap(owner)):
        yield name, owner, owner.__doc__
    elif inspect.isclass(owner):
        for base in (base for base in owner.__mro__ if base.__module__.startswith("ehrbert")):
            for method, function in inspect.getmembers(
                base, lambda one: inspect.isfunction(one) or inspect.ismethod(one)
            ):
                if method in vars(base) and (method in ("__init__", "__call__") or not method.startswith("_")):
                    yield f"{name}.{method}", function, base.__doc__ if method == "__init__" else function.__doc__


def test_every_public_class_and_function_describes_its_arguments():
    from ehrbert.scripts.run import TrainingRun

    lacking = []
    for name, owner in [*((name, getattr(ehrbert, name)) for name in ehrbert.__all__), ("TrainingRun", TrainingRun)]:
        for title, function, text in described(owner, name) if callable(owner) else ():
            arguments = set(inspect.signature(function).parameters) - {"self"}
            if title == "EHRBertConfig.__init__":
                arguments = set(ehrbert.EHRBertConfig.__annotations__)
            lacking += [f"{title}: {word}" for word in sorted(arguments - set(re.findall(r"\w+", text or "")))]
    assert lacking == []


@pytest.mark.parametrize("script", sorted(Path(__file__).parents[1].glob("examples/*.py")), ids=lambda path: path.name)
def test_the_example_scripts_use_public_names_only(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("ehrbert")]
    assert {node.module for node in imports} == {"ehrbert"}
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
