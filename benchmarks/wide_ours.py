"""snugtune's side of wide.py: a command and a job, as flags or as a call."""

import json
import sys
from pathlib import Path


def flags(command, job):
    words = [command, "--json", *["--no-base"] * (command == "eval")]  # The peer scores one model too.
    for name, value in job.items():
        words += [value] if name in ("run", "script") else [f"--{name.replace('_', '-')}", str(value)]
    return words


def run(command, job):
    import snugtune

    job = dict(job)
    if command == "train":
        return snugtune.train(**job).summary
    if command == "plan":
        return snugtune.plan(**job).to_json()
    if command == "doctor":
        return snugtune.diagnose(job.pop("script"), **job).to_json()
    trained = snugtune.Run(job.pop("run"))
    if command == "predict":
        return trained.predict([job.pop("text")] if "text" in job else Path(job.pop("data")), **job)
    return trained.evaluate(base=False, **job) if command == "eval" else trained.export(**job)


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], json.loads(sys.argv[2]))))
