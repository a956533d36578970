import subprocess
import sys

import pytest

from snugtune.doctor import diagnose
from snugtune.doctor.reading.oom import read_error
from snugtune.spec.sizes import GiB, MiB

NEW = (
    "CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of 24.00 GiB of which 256.00 MiB is "
    "free. {} Of the allocated memory {:.2f} GiB is allocated by PyTorch, and {:.2f} GiB is reserved by PyTorch but "
    "unallocated. If reserved but unallocated memory is large try setting X to avoid fragmentation."
)
FULL = NEW.format("Process 9 has 23.75 GiB memory in use.", 23, 0.25)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (FULL, None),
        (NEW.format("Process 9 has 23.75 GiB memory in use.", 18, 5.25), "fragmentation"),
        (
            NEW.format("Process 8 has 15.00 GiB memory in use. Process 9 has 8.75 GiB memory in use.", 8, 0),
            "other-process",
        ),
        (NEW.format("Process 9 has 5.90 GiB memory in use. " * 4, 5, 0), "all-ranks-on-gpu0"),
        ("[rank2]: torch.OutOfMemoryError: " + FULL, "all-ranks-on-gpu0"),
        ("ValueError: Attempting to unscale FP16 gradients.", "fp16-weights-with-amp"),
        ("Assertion `t >= 0 && t < n_classes` failed.", "labels-out-of-range"),
        ("KeyError: 'text'", None),
    ],
)
def test_what_the_error_alone_shows(error, cause):
    diagnosis = diagnose(error=error)
    assert diagnosis.cause == cause
    assert diagnosis.fits is None


def test_the_hint_on_fragmentation_is_dismissed_and_the_card_corrected():
    diagnosis = diagnose(error=FULL, gpu="a100-40gb")
    assert diagnosis.cause == "card-smaller-than-believed"
    assert diagnosis.card_bytes == 24 * GiB
    assert "only 256 MiB" in diagnosis.not_the_cause[0]


def test_a_wrapped_and_coloured_traceback_reads_like_the_bare_line():
    wrapped = "\n".join(f"│ \x1b[31m{word}\x1b[0m" for word in FULL.split())
    traceback = (
        f'Traceback:\n  File "a.py"\n    except torch.OutOfMemoryError:\n{wrapped}\n{FULL.replace("24.00", "8.00")}'
    )
    assert read_error(traceback) == read_error(FULL)
    assert (read_error(FULL).request, read_error(FULL).allocated) == (512 * MiB, 23 * GiB)


def test_every_shared_message_is_read(shared):
    for line in (shared / "doctor" / "oom-messages.txt").read_text().splitlines():
        failure = read_error(line)
        assert failure.out_of_memory, line
        assert bool(failure.request) == ("Tried to allocate" in line), line
        assert bool(failure.total) == ("total capac" in line or "max allowed" in line), line
        assert (failure.allocated is None) == (failure.total is None), line
        assert failure.others < (failure.total or 1), line


def test_an_error_alone_does_not_import_torch():
    code = f"import sys, snugtune.doctor as d; d.diagnose(error={FULL!r}); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
