"""The names in a run's folder, for all who write or read one. docs/runs.md says what each holds."""

JOB, SUMMARY, METRICS, SAMPLES = "job.yaml", "summary.json", "metrics.jsonl", "samples.jsonl"
PAGE, COMPARISON, HELD_OUT = "report.html", "comparison.json", "held_out.rows.jsonl"
LIKE_DATA = (METRICS, SAMPLES, HELD_OUT, SUMMARY, COMPARISON)  # A search for data files must pass over these.
MODEL, CHECKPOINTS = "model", "checkpoints"  # Each checkpoint has a MODEL too.
ORIGIN, ORIGIN_BASE = "origin", "origin-base"  # copies of the run that a run started from, and of the one beneath that
FOLDERS = (MODEL, CHECKPOINTS, ORIGIN, ORIGIN_BASE)  # What lies in each is listed there.
RESTART, LOCK = ".snugtune-restart.json", ".snugtune.lock"
STEP = "step-"  # With eight digits after it, this names a checkpoint.
EVERY_CHECKPOINT = f"{CHECKPOINTS}/{STEP}*"
STATE, MOMENTS = "state.json", "optimizer"  # in a checkpoint: where the run stands, and a folder with a file a shard
RECORD = "snugtune.json"  # beside saved weights: how they were trained, and so how to use them
LISTING = "snugtune-files.json"  # in a run, a model or an export: the files that snugtune wrote there
RUN_HEADING = "# A snugtune run. `snugtune train job.yaml` resumes it, and with another --out repeats it.\n"


def outputs(evaluates: bool, samples: bool) -> list[str]:
    """What a run of any format writes at its top level."""
    return [JOB, MODEL, CHECKPOINTS, METRICS, SUMMARY, PAGE] + [COMPARISON] * evaluates + [SAMPLES] * samples
