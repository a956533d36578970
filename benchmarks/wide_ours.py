"""snugtune's side of wide.py: a command and a job, as flags or as a call."""

import io
import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path


def flags(command, job):
    words = [command, "--json", *["--no-base"] * (command == "eval")]  # The peer scores one model too.
    for name, value in job.items():
        if name in ("run", "runs", "script"):
            words += value if name == "runs" else [value]
        elif name != "turns":  # Those are typed.
            words += [f"--{name.replace('_', '-')}", str(value)]
    return words


def _printed(words):
    """For a command that Python has no call for."""
    from snugtune import cli

    with redirect_stdout(io.StringIO()) as printed:
        cli.run(words)
    return json.loads(printed.getvalue())


def timed_writing(job, write):
    """Either side's `write(path, rows)`, without the time that reading the rows takes."""
    rows = list(map(json.loads, Path(job["data"]).read_text().splitlines()))
    started = time.process_time()
    write(Path(job["out"]), rows)
    return {"cpu_seconds": time.process_time() - started, "rows": len(rows)}


def run(command, job):
    import snugtune

    job = dict(job)
    if command == "train":
        return snugtune.train(**job).summary
    if command == "plan":
        return snugtune.plan(**job).to_json()
    if command == "doctor":
        return snugtune.diagnose(job.pop("script"), **job).to_json()
    if command == "data":
        return _printed(flags(command, job))
    if command == "compare":
        return snugtune.compare(job["runs"], page=job.get("out")).to_json()
    if command == "write":
        from snugtune.report.tables import write_table

        return timed_writing(job, write_table)
    trained = snugtune.Run(job.pop("run"))
    if command == "chat":
        turns = job.pop("turns")
        return list(map(trained.chat(**job).say, turns))
    if command == "predict" and "out" in job:
        return {"rows": trained.write_predictions(job.pop("data"), **job)}
    if command == "predict":
        return trained.predict([job.pop("text")] if "text" in job else Path(job.pop("data")), **job)
    return trained.evaluate(base=False, **job) if command == "eval" else trained.export(**job)


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], json.loads(sys.argv[2]))))
