"""`pipeline("ehr-forecast")`: the forecasts of `ehrbert predict`, for a table of events in memory."""

import os
from typing import Any

import pandas as pd
from transformers import Pipeline

from ehrbert.events.tables import to_events
from ehrbert.features.unknown import log_unknown
from ehrbert.forecast.inference import check_can_forecast
from ehrbert.forecast.table import Forecaster
from ehrbert.model.modeling_ehrbert import EHRBertForMultiTargetRegression
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.records import Records


class EHRForecastPipeline(Pipeline):
    """Call it with a DataFrame, a plain long table or MEDS events, and optionally `as_of` and `years`.

    It returns a DataFrame with one row for each person and target; a list of tables gives a list of them.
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
        if unknown := parameters.keys() - {"as_of", "years"}:
            raise TypeError(f"unknown option {min(unknown)!r}; this pipeline takes as_of and years")
        return {}, parameters, {}

    def preprocess(self, events: Any) -> dict[str, Any]:
        if not isinstance(events, pd.DataFrame):
            raise TypeError(f"this pipeline takes a pandas DataFrame of events, not a {type(events).__name__}")
        table, people, dated = to_events(events, self.processor.catalogue)
        return {"records": Records.from_events(table, self.processor.readings), "people": people, "dated": dated}

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, *parameters: dict) -> Any:
        """One table at a time: each is batched by its own people's lengths."""
        return (self.run_single(events, *parameters) for events in inputs)

    def _forward(self, inputs: dict[str, Any], as_of: Any = None, years: float | None = None) -> Any:
        forecaster = Forecaster(self.model, self.processor, inputs["dated"], as_of, years)
        return forecaster(inputs["records"], inputs["people"])

    def postprocess(self, outputs: tuple[pd.DataFrame, dict[str, int]]) -> pd.DataFrame:
        table, unknown = outputs
        log_unknown(unknown)
        return table

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        self.model.save_pretrained(save_directory, **kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:
        return self.model.push_to_hub(repo_id, **kwargs)
