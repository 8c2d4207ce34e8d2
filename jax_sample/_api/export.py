"""What `jax.export` needs to be told about our custom calls."""

import jax

from .._backends.ffi import modules


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts our custom calls as stable."""
    targets = (*modules.TARGETS.values(), *modules.STORED_TARGETS.values())
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
