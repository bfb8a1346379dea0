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
FEWEST_PEOPLE = {"small": 0, "base": 100_000, "large": 2_000_000}


@dataclass(frozen=True)
class Scale:
    """`restraint`, from 0 to 1, multiplies weight decay and dropout: more people are harder to learn by heart."""

    size: str
    steps: int
    restraint: float

    @classmethod
    def of(cls, people: int) -> "Scale":
        size = [name for name, fewest in FEWEST_PEOPLE.items() if people >= fewest][-1]
        return cls(size, round(6 * people**0.6), min((4000 / people) ** 0.4, 1))
