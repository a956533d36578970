"""The fields of a Job that may be set anew when its saved model is used."""

HOLDING = ("memory", "host_memory", "dtype", "quantize", "plain")
_COLUMNS = ("text_column", "prompt_column", "answer_column", "prompt_template", "ignore_columns")
_READING = (*_COLUMNS, "max_length", "max_prompt_length", "max_new_tokens")
EVALUATING = (*_READING, "label_column", "train_on", "skip_bad_rows", "reward", "reward_weights", *HOLDING)
PREDICTING = (*_READING, "temperature", "top_p", "top_k", "seed", *HOLDING)
