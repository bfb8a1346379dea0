"""What each model is called, and what it is. `--help` reads this too, so it imports nothing."""

MODELS = {
    "ehrbert": ("EHRBert", "a transformer over visits, averaged with a Gaussian process and a ridge regression"),
    "no_transformer": (
        "No transformer",
        "EHRBert without its transformer: the Gaussian process and the ridge regression",
    ),
    "recalibrated": ("Recalibrated", "the same model, with its forecasts and intervals adjusted to this data"),
    "paper": ("Paper's model", "the transformer and multi-target head of Poulain et al. (IEEE BIBM 2021)"),
    "only_conditions": ("Conditions only", "the paper's model, given only age and conditions"),
    "no_mtr": ("No MTR head", "the paper's model with one linear layer for a head"),
    "behrt": ("BEHRT", "a transformer over age and conditions, with a linear head"),
    "retain": ("RETAIN", "recurrent networks that attend to visits in reverse order"),
    "dipole": ("Dipole", "a bidirectional recurrent network with attention"),
    "stagenet": ("StageNet", "a recurrent network that tracks stages of disease"),
    "mean": ("Mean", "the mean label of the people it was fitted to"),
    "last_value": ("Last value", "the person's last reading"),
    "mixed": ("Mixed model", "a linear mixed model of each target, with a level and a slope for each person"),
    "ridge": ("Ridge", "ridge regression on summaries of the history and on every code"),
    "trees": ("Boosted trees", "gradient-boosted trees on summaries of the history and on a regression on every code"),
}
