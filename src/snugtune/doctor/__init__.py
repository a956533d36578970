"""Read a training script and its error, and find the causes."""

from snugtune.doctor.diagnosis import Diagnosis, diagnose
from snugtune.doctor.reading.oom import MAX_ERROR_BYTES

__all__ = ["MAX_ERROR_BYTES", "Diagnosis", "diagnose"]
