"""Check ehrbert on a GPU, in under 8 minutes, on people that it simulates. Without a GPU it is a rehearsal on the CPU.

    python benchmarks/gpu_check.py [--out build/gpu-check.json] [--only STEP ...]

Each step runs in processes of its own, and one that fails or runs out of time does not stop the others. The file of
results is written after each step. The exit status is 1 if any failed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

ROOT = Path(__file__).resolve().parents[1]
SECONDS, SECONDS_BEFORE_TIMING, SECONDS_A_TIMING = 465, 285, 60  # for all steps; for the checks; for one timing
PEOPLE, STEPS = 500, 20
CPU, PLAIN = {"CUDA_VISIBLE_DEVICES": ""}, {"EHRBERT_FAST_GPU": "0"}
# The most that one model's numbers may differ between devices, and two trainings' errors, as shares.
SAME_MODEL, SAME_MODEL_IN_BF16, SAME_TRAINING, SAME_GRADIENT = 0.001, 0.01, 0.03, 0.001
TARGETS = {"finetuning, batch 32": 5, "finetuning, batch 256": 2.5, "inference": 2.5}  # over stock BERT, for `paper`
ASK_DEVICE = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"


class Check:
    """The steps. Each returns its figures, with `ok` among them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.export, self.deadline = folder, folder / "export", time.monotonic() + SECONDS_BEFORE_TIMING
        self.threads = str(max((os.cpu_count() or 1) // 4, 1))

    def python(self, *words: object, env: dict[str, str] | None = None, seconds: float = SECONDS) -> str:
        usual = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
        usual |= {"EHRBERT_BENCH_DIR": str(self.folder), "EHRBERT_FAST_GPU": "1", "OMP_NUM_THREADS": self.threads}
        if (left := min(self.deadline - time.monotonic(), seconds)) <= 0:
            raise RuntimeError("no time was left for this step")
        process = subprocess.Popen(
            [sys.executable, *map(str, words)], cwd=self.folder, env=os.environ | usual | (env or {}),
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True,
        )  # fmt: skip
        try:
            output = process.communicate(timeout=left)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with the ranks and the workers that it started
            output = f"{process.communicate()[0]}\nstopped after {left:.0f} s"
        if process.returncode:
            raise RuntimeError(output[-3000:])
        return output

    def ehrbert(self, *words: object, env: dict[str, str] | None = None) -> None:
        self.python("-m", "ehrbert", *words, env=env)

    def worker(self, *words: str, **options: Any) -> list[dict[str, Any]]:
        lines = self.python(ROOT / "benchmarks" / "gpu_workers.py", *words, **options).splitlines()
        return [json.loads(line) for line in lines if line.startswith('{"')]

    def simulate(self) -> dict[str, Any]:
        self.ehrbert("simulate", self.export, "--patients", PEOPLE)
        return {"ok": True}

    def tasks(self) -> dict[str, Any]:
        self.worker("tasks")
        return {"ok": True}

    def train(self, name: str, env: dict[str, str] | None = None, preset: str = "forecast") -> dict[str, Any]:
        steps = STEPS if preset == "forecast" else 2
        self.ehrbert("train", self.export, "--out", name, "--preset", preset, "--max-steps", steps, env=env)
        return {"ok": True}

    def script(self) -> dict[str, Any]:
        launch = ("-m", "accelerate.commands.launch", "--num_processes", 1, ROOT / "examples" / "run_mtr.py")
        self.python(*launch, "--data", self.export, "--output_dir", "script", "--max_steps", STEPS)
        return {"ok": True}

    def compare(self) -> dict[str, Any]:
        models = ("--models", "retain,dipole,stagenet", "--folds", 2, "--max-steps", 3)
        self.ehrbert("compare", self.export, "--out", "compare", *models)
        return {"ok": bool(pd.read_csv(self.folder / "compare" / "metrics.csv")["rmse"].notna().all())}

    def errors_agree(self, name: str) -> dict[str, Any]:
        """The held-out RMSE of a model that was trained on the GPU, beside that of the CPU's."""
        own, cpu = (pd.read_csv(self.folder / run / "metrics.csv").query("model == 'ehrbert'") for run in (name, "cpu"))
        return differences(own["rmse"], cpu["rmse"], cpu["rmse"], SAME_TRAINING)

    def predict(self, model: str, env: dict[str, str] | None = None, most: float = SAME_MODEL) -> dict[str, Any]:
        """One model's forecasts on both devices, as shares of their intervals' widths."""
        own, cpu = (self.folder / f"{model}-{side}.csv" for side in ("gpu", "cpu"))
        for path, settings in ((own, env), (cpu, CPU)):
            self.ehrbert("predict", self.folder / model, self.export, "--out", path, env=settings)
        own, cpu = pd.read_csv(own), pd.read_csv(cpu)
        return differences(own["forecast"], cpu["forecast"], cpu["upper"] - cpu["lower"], most)

    def explain(self) -> dict[str, Any]:
        code = "import sys, ehrbert; ehrbert.explain('cpu', 'export', 7, sys.argv[1] + '.html').to_csv(sys.argv[1])"
        tables = []
        for name, env in (("effects-gpu", None), ("effects-cpu", CPU)):
            self.python("-c", code, name, env=env)
            tables.append(pd.read_csv(self.folder / name).sort_values(["target", "event", "first_age", "last_age"]))
        own, cpu = tables
        return differences(own["attribution"], cpu["attribution"], cpu["forecast"], SAME_MODEL)

    def gradients(self) -> dict[str, Any]:
        found = self.worker("gradients")
        return {"ok": len(found) == 4 and all(row["relative_error"] < SAME_GRADIENT for row in found), "models": found}

    def speed(self, preset: str, side: str) -> dict[str, Any]:
        env = {"OMP_NUM_THREADS": str(min(os.cpu_count() or 1, 8))} | ({} if side == "default" else PLAIN)
        found = self.worker("speed", preset, side, env=env, seconds=SECONDS_A_TIMING)
        return {"ok": True, "people_a_second": {row["work"]: round(row["speed"], 1) for row in found}}


def differences(own: pd.Series, cpu: pd.Series, scale: pd.Series, most: float) -> dict[str, Any]:
    shares = pd.Series(abs(own.to_numpy() - cpu.to_numpy()) / scale.to_numpy()).dropna()
    is_whole = 0 < len(shares) == cpu.count() == own.count()
    return {"ok": bool(is_whole and shares.max() <= most), "largest_difference": shares.max(), "allowed": most}


def ratios(steps: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Each timing of ours over stock BERT's."""
    speeds = {name: step.get("people_a_second", {}) for name, step in steps.items() if name.startswith("speed")}
    return {
        name: {work: round(speed / stock[work], 2) for work, speed in own.items() if work in stock}
        for name, own in speeds.items()
        if not name.endswith("stock") and (stock := speeds.get(f"{name.rpartition(' ')[0]} stock"))
    }


def rounds(check: Check) -> list[dict[str, Callable[[], dict[str, Any]]]]:
    """The steps of a round run side by side, and need only the rounds before it."""
    trainings = {"train cpu": ("cpu", CPU), "train": ("gpu",), "train plain": ("plain", PLAIN)}
    trainings["train paper"] = ("paper", None, "paper")
    return [
        {"simulate": check.simulate},
        {name: partial(check.train, *words) for name, words in trainings.items()}
        | {"accelerate launch": check.script, "inputs of the timings": check.tasks},
        {f"errors {name}": partial(check.errors_agree, name) for name in ("gpu", "plain", "script")}
        | {"predict": partial(check.predict, "cpu"), "predict script": partial(check.predict, "script")}
        | {"predict paper": partial(check.predict, "paper", None, SAME_MODEL_IN_BF16)}
        | {"explain": check.explain, "gradients": check.gradients, "compare": check.compare},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check.json")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="Run only the steps of these names.")
    given, began = parser.parse_args(), time.monotonic()
    given.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        check, steps = Check(Path(folder)), {}
        gpu = check.python("-c", ASK_DEVICE).splitlines()[-1]
        about = {"device": gpu or "no GPU: this is a rehearsal on the CPU, and shows nothing about one"}
        about |= {name: version(name) for name in ("torch", "transformers", "accelerate")}
        print(about["device"], flush=True)

        def attempt(step: tuple[str, Callable[[], dict[str, Any]]]) -> tuple[str, dict[str, Any]]:
            start = time.monotonic()
            try:
                found = step[1]()
            except Exception as error:
                found = {"ok": False, "error": f"{type(error).__name__}: {error}"}
            return step[0], found | {"seconds": round(time.monotonic() - start, 1)}

        def run(some: dict[str, Callable[[], dict[str, Any]]], at_once: int) -> None:
            chosen = [step for step in some.items() if not given.only or step[0] in given.only]
            with ThreadPoolExecutor(at_once) as pool:
                for name, found in pool.map(attempt, chosen):
                    steps[name] = found
                    print(f"{name}: {json.dumps(found)}", flush=True)
                    results = about | {"seconds": round(time.monotonic() - began), "steps": steps}
                    results |= {"over_stock": ratios(steps), "targets_for_paper": TARGETS}
                    given.out.write_text(json.dumps(results, indent=2) + "\n")

        for some in rounds(check):
            run(some, min(os.cpu_count() or 1, 6))
        check.deadline = began + SECONDS
        sides = [*(("paper", side) for side in ("stock", "plain", "default")), ("forecast", "default")]
        run({f"speed {preset} {side}": partial(check.speed, preset, side) for preset, side in sides}, 1)
    failed = [name for name, found in steps.items() if not found["ok"]]
    print(f"Wrote {given.out}. Failed: {', '.join(failed) or 'none'}.")
    sys.exit(bool(failed) or not steps)


if __name__ == "__main__":
    main()
