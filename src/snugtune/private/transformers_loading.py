"""transformers' undocumented rules for converting a checkpoint's keys and tensors. Importing them loads torch."""
# ruff: noqa: F401

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
