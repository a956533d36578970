"""The fields of a Job that may be set anew when its saved model is used."""

HOLDING = ("memory", "host_memory", "dtype", "quantize", "plain")
_COLUMNS = ("text_column", "prompt_column", "answer_column", "pair_columns", "prompt_template", "ignore_columns")
# These describe the files of one job, so other data does not inherit them from the run.
OF_THE_FILES = {"encoding": None, "streaming": False}
_READING = (*_COLUMNS, *OF_THE_FILES, "max_length", "max_prompt_length", "max_new_tokens")
EVALUATING = (
    *_READING,
    "label_column",
    "decimal_mark",
    "train_on",
    "line_by_line",
    "skip_bad_rows",
    "reward",
    "reward_weights",
    "objective",
    "metric",
    *HOLDING,
)
_SAMPLING = ("temperature", "top_p", "top_k", "seed")
PREDICTING = (*_READING, *_SAMPLING, *HOLDING)
CHATTING = ("max_prompt_length", "max_new_tokens", *_SAMPLING, *HOLDING)
