"""How many tokens a job's rows may have, and what a stream's unseen rows are planned for."""

from snugtune.data.cuts import Limits
from snugtune.data.encode import RowEncoder
from snugtune.data.lengths import Shape, bounding_shape
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

_REWRITTEN_CHAT = 4  # times max_length: the most that a stream's chat may come to, over all its sequences


def limits_of(job: Job, context: int, stream: bool = False) -> Limits:
    samples = job.task_spec.samples
    if stream:
        needed = {"max_steps": job.max_steps}
        needed |= (
            {"max_prompt_length": job.max_prompt_length or job.max_length}
            if samples
            else {"max_length": job.max_length}
        )
        if missing := [name for name, value in needed.items() if value is None]:
            raise InputError(
                "The data is a stream, so its number of rows and its longest row cannot be known beforehand.\n"
                f"Give {' and '.join(missing)}, or pass a list."
            )
    length = min(job.max_length or context, context)
    if samples:
        if length <= (job.max_new_tokens or 0):
            limit = "max_length" if length == job.max_length else "the model's context"
            raise InputError(
                f"max_new_tokens ({job.max_new_tokens}) leaves no room for a prompt within {limit} ({length}).\n"
                "Lower --max-new-tokens."
            )
        length = min(length - (job.max_new_tokens or 0), job.max_prompt_length or length)
    prompt = length if job.task_spec.rows == "labels" else min(length, job.max_prompt_length or length)
    return Limits(length, prompt, _REWRITTEN_CHAT * length if stream else None)


def stream_shape(coder: RowEncoder, has_chats: bool) -> Shape:
    length = coder.limits.length
    if coder.task.rows == "answers" and has_chats and coder.template.rewrites:
        return bounding_shape(length, _REWRITTEN_CHAT * length)
    return bounding_shape(length, 2 * length - 1 if coder.task.rows in ("pairs", "rated") else length)
