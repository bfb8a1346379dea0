"""Upload a checkpoint to the Hub."""

import logging

from ehrbert.checkpoint import Model, open_checkpoint
from ehrbert.errors import EHRBertError
from ehrbert.quiet import quiet

log = logging.getLogger("ehrbert")


def push(model: Model, repo_id: str, *, public: bool = False, branch: str | None = None) -> str:
    """Upload a checkpoint's weights, processor, code and card, and no other file in its folder. Returns the commit.

    Args:
        model: The checkpoint's folder or Hub id.
        repo_id: `owner/name`. The repository is made if there is none.
        public: Let everyone see it.
        branch: By default `main`.
    """
    network = open_checkpoint(model)
    try:
        with quiet():
            commit = network.push_to_hub(repo_id, private=not public, revision=branch)
    except EHRBertError:
        raise
    except Exception as error:  # the client's own errors, and those of whichever HTTP library it uses
        raise EHRBertError(f"{repo_id}: the push failed: {' '.join(str(error).split())}") from None
    log.info("Pushed %s to %s, as commit %s", model, repo_id, commit.oid)
    return commit.oid
