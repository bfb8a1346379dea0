"""Make the Auto classes and `pipeline` know this package, without importing Transformers before the user does."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def register_on_import() -> None:
    """At once if Transformers is imported. If not, a hook waits for that, and then removes itself."""
    if sys.modules.get("transformers") is None:
        sys.meta_path.insert(0, _AfterImport())
    else:
        _register()


def _register() -> None:
    import transformers
    from transformers.pipelines import PIPELINE_REGISTRY

    from ehrbert.forecast.pipeline_ehrbert import EHRForecastPipeline
    from ehrbert.model import modeling_ehrbert  # noqa: F401  # it fills HEADS
    from ehrbert.model.base import HEADS
    from ehrbert.model.configuration_ehrbert import EHRBertConfig
    from ehrbert.model.processing_ehrbert import EHRBertProcessor
    from ehrbert.storage.remote_code import TASK

    transformers.AutoConfig.register(EHRBertConfig.model_type, EHRBertConfig, exist_ok=True)
    transformers.AutoProcessor.register(EHRBertConfig, EHRBertProcessor, exist_ok=True)
    for head in reversed(HEADS.values()):  # the first of an Auto class stays, and hands over to the others
        getattr(transformers, head.auto_class_name).register(EHRBertConfig, head, exist_ok=True)
    auto_class = transformers.AutoModelForSequenceClassification
    PIPELINE_REGISTRY.register_pipeline(TASK, EHRForecastPipeline, pt_model=auto_class)


class _AfterImport:
    """Registers once Transformers is imported, and no module of this package is half imported."""

    importing = 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "transformers" and not name.startswith("ehrbert."):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_register(module: ModuleType) -> None:
                self.importing += 1
                try:
                    execute(module)
                finally:
                    self.importing -= 1
                if not self.importing and sys.modules.get("transformers") is not None and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _register()

            spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec
