"""How the default model and its training grow with the cohort. The hardware plays no part."""

from dataclasses import dataclass


def _shape(width: int, layers: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(width // 32, 4),
        "intermediate_size": 2 * width,
    }


SIZES = {"small": _shape(64, 2), "base": _shape(96, 3), "large": _shape(256, 6)}
# The training people from which each is chosen.
SIZE_FROM = {"small": 0, "base": 100_000, "large": 2_000_000}
BATCH_FROM = {32: 0, 64: 5_000, 128: 50_000}


@dataclass(frozen=True)
class Scale:
    """`restraint` multiplies weight decay and dropout: more people are harder to learn by heart."""

    size: str
    steps: int
    batch_size: int
    restraint: float

    @classmethod
    def of(cls, people: int) -> "Scale":
        size = [name for name, fewest in SIZE_FROM.items() if people >= fewest][-1]
        batch_size = max(batch for batch, fewest in BATCH_FROM.items() if people >= fewest)
        return cls(size, round(220 * people**0.25), batch_size, min((4000 / max(people, 1)) ** 0.4, 1.3))
