"""What differs between model families. Whatever is missed here is caught by the check at load."""

from snugtune.families.config import attention_cap, head_size, is_encoder
from snugtune.families.modules import expert_stacks, is_projection
from snugtune.families.records import context_of, family_of

__all__ = ["attention_cap", "context_of", "expert_stacks", "family_of", "head_size", "is_encoder", "is_projection"]
