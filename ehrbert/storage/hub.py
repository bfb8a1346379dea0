"""Fetch a checkpoint's data files from the Hub, and upload a checkpoint and nothing else."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi
from transformers.utils import cached_file

from ehrbert.errors import CheckpointError
from ehrbert.storage.files import CARD, CONFIG, PROCESSOR, TOKENIZER, TOKENIZER_CONFIG, weight_files, weight_names

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def fetch(name: str, variant: str | None = None, **options: Any) -> Path:
    """The folder that holds a checkpoint. From the Hub, its data files are fetched, all of one commit, and no code."""
    if Path(name).is_dir():
        return Path(name, options.get("subfolder") or "")
    config = Path(cached_file(name, CONFIG, **options))
    commit = config.parents[len(Path(options.get("subfolder") or "").parts)].name

    def get(*files: str) -> None:
        for file in files:
            cached_file(name, file, **options | {"revision": commit, "_raise_exceptions_for_missing_entries": False})

    single, index = weight_names(variant)
    get(single, PROCESSOR, TOKENIZER, TOKENIZER_CONFIG, CARD)
    if not config.with_name(single).exists():
        get(index)
        get(*weight_files(config.parent, name, variant))
    return config.parent


def upload(
    save: Callable[[str], None],
    repo_id: str,
    *,
    private: bool | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    token: bool | str | None = None,
) -> CommitInfo:
    """Commit what `save` writes into an empty folder. The rest is as in a model's `push_to_hub`."""
    api = HfApi(token=token)
    repo_id = open_repository(api, repo_id, private=private is not False)
    if revision not in (None, "main") and not str(revision).startswith("refs/pr/"):
        api.create_branch(repo_id, branch=str(revision), exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        return api.create_commit(
            repo_id,
            [CommitOperationAdd(path.name, path) for path in sorted(Path(folder).iterdir())],
            commit_message=commit_message or "Upload the checkpoint",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
        )


def open_repository(api: HfApi, repo_id: str, *, private: bool) -> str:
    """Create it if need be, and return its full id. One that exists keeps its visibility, so that is checked."""
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and api.model_info(repo_id).private is False:
        raise CheckpointError(f"{repo_id}: is public; to push there, say --public (in Python, private=False)")
    return repo_id
