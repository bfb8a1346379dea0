"""The data files of a checkpoint, and how each is checked before anything uses it."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from ehrbert.errors import CheckpointError

FORMAT_VERSION = 2
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
PROCESSOR, TOKENIZER, TOKENIZER_CONFIG = "processor_config.json", "tokenizer.json", "tokenizer_config.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

Weights = dict[str, torch.Tensor]


@contextmanager
def naming(name: str, file: str) -> Iterator[None]:
    """Whatever goes wrong in reading a file becomes one line that names it."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{name}/{file}: is missing, so this is not a whole ehrbert checkpoint") from None
    except Exception as error:  # `tokenizers` raises plain Exception
        raise CheckpointError(f"{name}/{file}: is damaged: {' '.join(str(error).split())[:200]}") from None


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """The stored settings, once they are known to be of a format that this release reads."""
    if (folder / ADAPTER).exists():  # where PEFT is installed, Transformers would follow it, perhaps to a pickle
        raise CheckpointError(
            f"{name}/{ADAPTER}: is no part of an ehrbert checkpoint; open an adapter with `PeftModel.from_pretrained`, "
            "and save `merge_and_unload()` in a folder of its own"
        )
    with naming(name, CONFIG):
        stored = json.loads((folder / CONFIG).read_bytes())
        if stored["model_type"] != "ehrbert":
            raise CheckpointError(f"{name}/{CONFIG}: describes a {stored['model_type']!r} model, not an ehrbert one")
        if stored["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{name}/{CONFIG}: has the newer format {stored['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade ehrbert"
            )
    return stored


def weight_names(variant: str | None) -> tuple[str, str]:
    """What Transformers calls the one file of weights, and the index that lists several."""
    tag = f".{variant}" if variant else ""
    return f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"


def weight_files(folder: Path, name: str, variant: str | None) -> list[str]:
    """The file of weights, or the shards that stand in its place."""
    single, index = weight_names(variant)
    if (folder / single).exists() or not (folder / index).exists():
        return [single]
    with naming(name, index):
        shards = sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
        if not all(re.fullmatch(r"model[\w.-]*\.safetensors", shard) for shard in shards):
            raise ValueError("it names a file that is no shard of safetensors")
    return shards


def read_weights(folder: Path, name: str, variant: str | None) -> Weights:
    weights: Weights = {}
    for shard in weight_files(folder, name, variant):
        with naming(name, shard), safe_open(folder / shard, "pt") as file:
            part = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            if (checksum := (file.metadata() or {}).get("sha256")) and checksum != weights_digest(part):
                raise ValueError("its weights do not match their checksum")
            if not all(value.isfinite().all() for value in part.values()):
                raise ValueError("some weights are not finite")
        weights |= part
    return weights


def add_checksum(path: Path) -> None:
    """In the file's own header, so that it holds for any shard or variant."""
    weights = load_file(path)
    checksum = weights_digest(weights)
    content = save(weights, metadata={"format": "pt", "sha256": checksum})
    # Safetensors puts its metadata in a random order, and the same weights should give the same bytes.
    first, second = b'"format":"pt"', f'"sha256":"{checksum}"'.encode()
    path.unlink()  # it is still mapped
    path.write_bytes(content.replace(second + b"," + first, first + b"," + second, 1))


def weights_digest(weights: Weights) -> str:
    total = hashlib.sha256()
    for key in sorted(weights):
        total.update(key.encode())
        total.update(weights[key].detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()
