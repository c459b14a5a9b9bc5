"""Layer names as a state_dict has them."""

from __future__ import annotations

# By class name, the key under which a wrapper holds the module that it stands in for.
STATE_DICT_WRAPPERS = {
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def plain_name(name: str) -> str:
    """From a name as named_modules gives it, which is also how older files have it."""
    return ".".join(part for part in name.split(".") if part not in STATE_DICT_WRAPPERS.values())


def plain_pattern(pattern: str) -> str:
    """A pattern that names only the outermost wrapper covers every layer."""
    return plain_name(pattern) or (pattern and "*")
