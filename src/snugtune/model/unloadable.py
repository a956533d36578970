"""The weights on which PEFT could not load an adapter. They get none, so that a run's adapter is all of the run."""

from snugtune.model.skeleton import Skeleton
from snugtune.private import transformers_loading as loading
from snugtune.storage.adapter import A


def unloadable(skeleton: Skeleton) -> set[str]:
    """PEFT refuses some by name. Others it passes over with a warning, having renamed their keys to nothing."""
    # It applies transformers' rules for a checkpoint's old names, and a few of those also match the new names.
    rules = loading.get_model_conversion_mapping(skeleton.model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    keys = {name: name + A for name in skeleton.projections}
    keys |= {name: name.rpartition(".")[0] + A for name in skeleton.stacks}
    lost = {name for name, key in keys.items() if not key.endswith(loading.rename_source_key(key, renamings, [])[0])}
    refused = {name for name in keys if name.rpartition(".")[2] in skeleton.family.unadapted}
    return refused | lost
