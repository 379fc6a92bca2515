"""What this machine's processor is, and how much of it this process may use."""

import contextlib
import math
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def _cpu_info(*keys: str) -> str:
    """The first of these fields that Linux reports. Empty on other systems."""
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith(keys):
                return line.partition(":")[2].strip()
    return ""


def cpu_name() -> str:
    return _cpu_info("model name") or platform.processor()


def cpu_features() -> set[str]:
    features = set(_cpu_info("flags", "Features").split())
    if features & {"avx512_vnni", "avx_vnni"}:
        features.add("vnni")  # With either, sums of int8 products cannot saturate.
    return features


def unmet_cpu_requirement(requires: Mapping[str, Any]) -> str | None:
    """The processor that an artifact was built for, in words, if this is another kind."""
    if requires.get("machine", platform.machine()) != platform.machine():
        return f"{requires['machine']} processors"
    for feature, needed in requires.get("cpu_features", {}).items():
        if (feature in cpu_features()) != needed:
            return f"a processor {'with' if needed else 'without'} {feature}"
    return None


def default_threads() -> int:
    """The cores that a CPU quota or affinity allows, or 0 to leave the choice to the runtime.

    ONNX Runtime would take all the host's cores, whatever those limits say.
    """
    membership = Path("/proc/self/cgroup")
    if "ORT_INTRA_OP_NUM_THREADS" in os.environ or not membership.exists():
        return 0
    cores = len(os.sched_getaffinity(0))
    cgroup = Path(membership.read_text().rpartition("::")[2].strip())
    for folder in (cgroup, *cgroup.parents):
        with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
            quota, period = Path(f"/sys/fs/cgroup{folder}/cpu.max").read_text().split()
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores if cores < (os.cpu_count() or 0) else 0
