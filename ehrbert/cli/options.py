"""The arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ehrbert.errors import EHRBertError

Command = Callable[..., None]

Source = Annotated[
    str,
    typer.Argument(
        help="An OMOP, MEDS, FHIR or Synthea folder, a table (CSV, Parquet, xlsx, Stata, SAS, SPSS), an OMOP "
        "database's file or URL, or a folder that prepare wrote.",
        metavar="SOURCE",
    ),
]
Model = Annotated[str, typer.Argument(help="A checkpoint's folder or Hub id.", metavar="MODEL")]
Out = Annotated[Path, typer.Option(help="The folder to write.", metavar="DIR")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")]
Seed = Annotated[
    int, typer.Option(metavar="S", help="Seeds the weights and batches. Splits follow the ids alone.", min=0, max=2**31)
]
Cohort = Annotated[
    str,
    typer.Option(
        metavar="all|paper|FILE",
        help="paper: under 40, 4 to 50 visits, over 7 years of record. FILE: your own people and cut-offs, with the "
        "columns person_id, index_date or index_age, and perhaps split and groups such as site.",
    ),
]
Predictions = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write each scored person's labels and forecasts to this CSV or Parquet file."),
]
Years = Annotated[
    str | None, typer.Option(help="Years ahead, such as 3 or 1,2,3. By default the model's gap.", metavar="Y[,Y...]")
]
OutFile = Annotated[Path, typer.Option(help="The CSV or Parquet file to write.", metavar="FILE", show_default=False)]
AsOf = Annotated[
    str | None,
    typer.Option(
        metavar="DATE|FILE",
        help="Read nothing after this date, or after each row of this index file. By default, a person's last event.",
    ),
]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="A branch, tag or commit of a model on the Hub.")]

# The Python keyword: (its type, what follows the flag, help). A list or a dict is given by repeating the flag.
READING = {
    "format": (str, "KIND", "omop, meds, fhir, synthea, long or wide. By default it is recognised."),
    "columns": (dict, "NAME=HEADER", "What a table's column holds, as in person_id=MRN or sbp=SYS."),
    "units": (dict, "TARGET=UNIT", "The unit of a target's values that state none, as in weight=lb."),
    "date_order": (str, "dmy|mdy", "How to read dates such as 01/02/2024."),
    "decimal": (str, ".|,", "The decimal mark, for numbers such as 1,234."),
    "encoding": (str, "NAME", "The encoding of text files that are not UTF-8, as in windows-1252."),
    "missing": (list, "[TARGET=]N,N", "More numbers that stand for a missing value, as in 999,888 or hdl=99."),
    "vocabulary": (str, "DIR", "An Athena folder, or the database's schema of vocabulary tables."),
    "schema": (str, "NAME", "The database schema that holds the OMOP tables."),
    "targets": (str, "FILE", "Your own catalogue of targets, in TOML."),
}
DESIGN = {
    "min_age": (float, "YEARS", "The lowest age at the cut-off."),
    "max_age": (float, "YEARS", "Keep people under this age at the cut-off."),
    "min_visits": (int, "N", "The fewest visits in the whole record."),
    "max_visits": (int, "N", "The most visits in the whole record."),
    "min_years": (float, "YEARS", "Keep people with more years of record than this."),
    "gap_years": (float, "YEARS", "Years from the cut-off to the label window (3)."),
    "window_years": (float, "YEARS", "Length of the label window (1)."),
    "index_date": (str, "YYYY-MM-DD", "Cut every record at this date, not back from its last target reading."),
    "index_visit": (int, "N", "Cut each record at the person's visit of this number."),
    "split_date": (str, "YYYY-MM-DD", "Fit nothing after this date, and score forecasts from it on."),
    "readings": (str, "routine|all", "all: also use the readings of inpatient and emergency visits."),
    "subsample": (int, "N", "Use only this many people, chosen by a hash of their ids."),
}
REPORT = {"min_cell": (int, "N", "Round the report's counts to N, and hide smaller ones (25). 0 gives exact counts.")}
TRAINING = {
    "size": (str, "small|base|large", "The size of the default model. By default it follows from the cohort."),
    "learning_rate": (float, "RATE", "The peak learning rate (0.006 for the default model)."),
    "without": (
        str,
        "A,B,...",
        "Inputs to leave out: age, sex, race, ethnicity, conditions, drugs, procedures, observations, measurements.",
    ),
    "vocabulary_size": (int, "N", "The most tokens for each kind of code (20,000; for the paper's model, 500)."),
    "horizons": (str, "Y,Y,...", "The years ahead that the forecast preset learns (1,2,3,4,5)."),
    "epochs": (float, "N", "The most epochs of fine-tuning."),
    "pretraining_epochs": (float, "N", "The most epochs of pre-training (0; for the paper's model, 50)."),
    "max_steps": (int, "N", "The most steps of each stage."),
}


def with_options(panel: str, table: dict[str, tuple[Any, str, str]]) -> Callable[[Command], Command]:
    """Add a table of options to a command. Those that the user gave reach it as the one keyword `options`."""

    def flag(name: str) -> str:
        return "--" + (name.removesuffix("s") if table[name][0] is dict else name).replace("_", "-")

    def parameter(name: str, kind: Any, shape: str, text: str) -> inspect.Parameter:
        option = typer.Option(flag(name), metavar=shape, help=text, rich_help_panel=panel)
        annotation = Annotated[list[str] | None, option] if kind in (dict, list) else Annotated[kind | None, option]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(*, options: dict[str, Any] | None = None, **arguments: Any) -> None:
            options = options or {}
            for name, (kind, shape, _) in table.items():
                if (value := arguments.pop(name)) is not None:
                    options[name] = pairs_of(flag(name), shape, value) if kind is dict else value
            command(**arguments, options=options)

        parameters = [found for found in inspect.signature(command).parameters.values() if found.name != "options"]
        parameters += [parameter(name, *entry) for name, entry in table.items()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {found.name: found.annotation for found in parameters}
        return wrapper

    return decorate


def pairs_of(flag: str, shape: str, items: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, mark, value = map(str.strip, item.partition("="))
        if not mark or not key or key in pairs:
            raise EHRBertError(f"{flag} {item}: write it as {shape}, once for each name")
        pairs[key] = value
    return pairs


with_source_options = with_options("Reading the source", READING)
with_design_options = with_options("Cohort and windows", DESIGN)
with_report_options = with_options("The report", REPORT)
with_training_options = with_options("Training", TRAINING)
