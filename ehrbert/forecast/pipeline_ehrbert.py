"""`pipeline("ehr-forecast")`: what `ehrbert predict` and `risks` give, for a table of events in memory."""

import os
from typing import Any

import pandas as pd
from transformers import Pipeline

from ehrbert.errors import EHRBertError
from ehrbert.events.tables import to_events
from ehrbert.features.unknown import log_unknown
from ehrbert.forecast.draws import draws_table
from ehrbert.forecast.forecaster import Forecaster
from ehrbert.forecast.inference import check_can_forecast
from ehrbert.forecast.outlook import Outlook
from ehrbert.forecast.risks import risks_table
from ehrbert.forecast.table import forecasts_table
from ehrbert.model.modeling_ehrbert import EHRBertForMultiTargetRegression
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.records import Records

QUESTION, ANSWER = ("as_of", "years"), ("risks", "conditions", "draws", "seed")


class EHRForecastPipeline(Pipeline):
    """Call it with a DataFrame, a plain long table or MEDS events, and optionally `as_of` and `years`.

    It returns a DataFrame with one row for each person and target; a list of tables gives a list of them.
    With `risks=True`, and perhaps more `conditions`, the rows are those of `ehrbert.risks`. With `draws`, and perhaps
    a `seed`, they are those of `ehrbert.predict` with that option.
    """

    # The model brings its processor.
    _load_processor = _load_tokenizer = False
    _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(
        self,
        model: EHRBertForMultiTargetRegression,
        *args: Any,
        processor: EHRBertProcessor | None = None,
        **kwargs: Any,
    ) -> None:
        model.processor = model.processor if processor is None else processor
        check_can_forecast(model)
        super().__init__(model, *args, processor=model.processor, **kwargs)

    def _sanitize_parameters(self, **parameters: Any) -> tuple[dict, dict, dict]:
        parameters.pop("local_files_only", None)  # `pipeline()` passes it on
        if unknown := parameters.keys() - {*QUESTION, *ANSWER}:
            raise TypeError(f"unknown option {min(unknown)!r}; this pipeline takes {', '.join(QUESTION + ANSWER)}")
        question, answer = ({key: parameters[key] for key in keys if key in parameters} for keys in (QUESTION, ANSWER))
        return {}, question, answer

    def preprocess(self, events: Any) -> dict[str, Any]:
        if not isinstance(events, pd.DataFrame):
            raise TypeError(f"this pipeline takes a pandas DataFrame of events, not a {type(events).__name__}")
        table, people, dated = to_events(events, self.processor.catalogue)
        return {"records": Records.from_events(table, self.processor.readings), "people": people, "dated": dated}

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, *parameters: dict) -> Any:
        """One table at a time: each is batched by its own people's lengths."""
        return (self.run_single(events, *parameters) for events in inputs)

    def _forward(self, inputs: dict[str, Any], as_of: Any = None, years: Any = None) -> Any:
        forecaster = Forecaster(self.model, self.processor, inputs["dated"], as_of, years)
        computed, unknown = forecaster(inputs["records"])
        log_unknown(unknown)
        return Outlook.of(forecaster, computed, inputs["people"])

    def postprocess(
        self, outlook: Outlook, risks: bool = False, conditions: Any = None, draws: int | None = None, seed: int = 0
    ) -> pd.DataFrame:
        if (risks and draws is not None) or (conditions is not None and not risks):
            raise EHRBertError("ask for risks=True, with any conditions, or for draws")
        if risks:
            return risks_table(outlook, conditions)
        return forecasts_table(outlook) if draws is None else draws_table(outlook, draws, seed)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        self.model.save_pretrained(save_directory, **kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:
        return self.model.push_to_hub(repo_id, **kwargs)
