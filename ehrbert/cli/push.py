from typing import Annotated

import typer

from ehrbert.cli.options import Model


def push(
    model: Model,
    repo_id: Annotated[str, typer.Argument(help="The repository, as owner/name.", metavar="REPO_ID")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it. By default it is private.")] = False,
    branch: Annotated[str | None, typer.Option(help="Push to this branch, not to main.")] = None,
) -> None:
    """Upload a checkpoint to the Hugging Face Hub: weights, processor, code and card, and nothing else.

    Example: ehrbert push run/model my-lab/ehrbert-heart
    """
    from ehrbert.commands.push import push

    push(model, repo_id, public=public, branch=branch)
