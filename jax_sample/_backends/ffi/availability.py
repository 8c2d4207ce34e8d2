"""Whether the native code can run where a program is going and, if not, what the user can do."""

import functools
import re
from typing import Any

from ..destination import Destination
from . import modules


def obstacle(destination: Destination) -> str:
    """Whole sentences, or "". A program with no client, as from `jax.export`, needs no device."""
    # The CPU module also sizes the workspaces of CUDA calls.
    for needed in ("cpu", destination.platform):
        if needed in modules.WHY_MISSING:
            return modules.WHY_MISSING[needed]
    if destination.platform == "cuda" and destination.client is not None:
        return _obstacle_among_gpus(destination.client)
    return ""


@functools.cache
def _obstacle_among_gpus(client: Any) -> str:
    attached = client.local_devices()
    reasons = [_obstacle_on(device, device in attached) for device in client.devices()]
    reason = next(filter(None, reasons), "")
    if reason and not all(reasons):
        return f"{reason} To run natively on the other GPUs, hide it with CUDA_VISIBLE_DEVICES."
    return reason


def _obstacle_on(device: Any, is_attached: bool) -> str:
    capability = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    if not capability:
        return ""  # This client has no NVIDIA GPUs, and only exports a program for them.
    gpu, least = f"{device} ({device.device_kind})", modules.cuda.least_compute_capability
    if int("".join(capability.groups())) < least:
        return (
            f"{gpu} has compute capability {capability[0]}, and this build's kernels need "
            f"{least / 10}. A build can start from 7.5, with JAX_SAMPLE_CUDA_ARCHITECTURES=75. On "
            'older GPUs, pass implementation="xla", which gives the same results and no warning.'
        )
    if is_attached and (error := modules.cuda.why_unusable(device.local_hardware_id)):
        major, minor = divmod(modules.cuda.runtime_version // 10, 100)
        return (
            f"The kernels were built with CUDA {major}.{minor}, and do not load on {gpu}: {error}. "
            "Update the NVIDIA driver, or reinstall jax_sample on this machine with an nvcc that "
            "the driver supports. A build with CUDA 12.8 serves both jax[cuda12] and jax[cuda13]."
        )
    return ""
