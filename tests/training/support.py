"""A text, and a run that learns some of it in a fraction of a second."""

from inkstream.training.run import open_run

TEXT = "".join(f"{n} mice, {n + 1} 猫 and a 🐝\n" for n in range(60))
TINY = {
    "layers": 1,
    "heads": 2,
    "dimension": 16,
    "context": 16,
    "steps": 12,
    "batch_size": 4,
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "evaluate_every": 4,
    "evaluation_batches": 2,
}


def write_text(folder, text=TEXT):
    path = folder / "text.txt"
    path.write_text(text, encoding="utf-8")
    return path


def train(text, out, stop_at=None, **fields):
    """The reports of a tiny run. At `stop_at` it is dropped without saving, as by a kill."""
    reports = []
    fields = ({} if fields.get("resume") else TINY) | {"device": "cpu"} | fields
    with open_run(text, out, **fields) as run:
        for report in run.steps():
            reports.append(report)
            if report.step == stop_at:
                break
    return reports


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
