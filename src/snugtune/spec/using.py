"""The fields of a Job that may be set anew when its saved model is used, and the forms that it is exported in."""

OF_THE_MACHINE = ("memory", "host_memory", "disk", "cache", "disk_speed", "plain")
HOLDING = (*OF_THE_MACHINE, "dtype", "quantize")
_COLUMNS = ("text_column", "prompt_column", "answer_column", "pair_columns", "prompt_template", "ignore_columns")
# These describe the files of one job, so other data does not inherit them from the run.
OF_THE_FILES = {"encoding": None, "streaming": False}
_READING = (*_COLUMNS, "image_column", *OF_THE_FILES, "max_length", "max_prompt_length", "max_new_tokens")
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
FORMATS = ("safetensors", "gguf")
# These are llama.cpp's quantisations that need no importance matrix, from the largest to the smallest.
GGUF_TYPES = (
    *("q8_0", "q6_k", "q5_1", "q5_k_m", "q5_k_s", "q5_0", "q4_1", "q4_k_m", "q4_k_s", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)
