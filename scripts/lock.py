"""Print the pins for requirements.lock: what is installed of all that onnxd's extras need."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

LINUX_X86 = "sys_platform == 'linux' and platform_machine == 'x86_64'"
ELSEWHERE = "sys_platform != 'linux' or platform_machine != 'x86_64'"


def main() -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    # TensorRT takes gigabytes, and only those who want it install it.
    extras = [line for name in optional.keys() - {"tensorrt"} for line in optional[name]]
    pending = [(line, "") for line in [*project["dependencies"], *extras, "setuptools"]]
    pins, seen = {}, set()
    while pending:
        line, extra = pending.pop()
        needed = Requirement(line)
        if (line, extra) in seen:
            continue
        if needed.marker and not needed.marker.evaluate({"extra": extra}):
            continue
        seen.add((line, extra))
        pins[canonicalize_name(needed.name)] = metadata.version(needed.name)
        dependencies = metadata.requires(needed.name) or []
        pending += [
            (dependency, extra) for dependency in dependencies for extra in ("", *needed.extras)
        ]
    print("# Written by `make lock`.")
    for name, version in sorted(pins.items()):
        if name.startswith(("nvidia-", "cuda-", "triton", "onnxruntime-gpu")):
            print(f"{name}=={version}; {LINUX_X86}")
        else:
            print(f"{name}=={version}")
    print(f"onnxruntime=={pins['onnxruntime-gpu']}; {ELSEWHERE}")


main()
