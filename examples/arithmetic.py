"""A batched reward. `answer` is a column of the data, with an entry for each response."""

import re


def exact(responses: list[str], answer: list[int]) -> list[bool]:
    """Whether the last number in each response is the right one."""
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", response) for response in responses]
    return [found[-1:] == [str(right)] for found, right in zip(numbers, answer, strict=True)]
