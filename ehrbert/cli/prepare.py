from typing import Any

from ehrbert.cli.options import Out, Overwrite, Source, with_source_options


@with_source_options
def prepare(source: Source, out: Out, overwrite: Overwrite = False, *, options: dict[str, Any]) -> None:
    """Clean an export once, into a MEDS data set with an account of every row.

    Example: ehrbert prepare omop_export/ --out prepared/
    """
    from ehrbert.commands.prepare import prepare

    prepare(source, out, overwrite=overwrite, **options)
