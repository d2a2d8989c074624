"""Writes wheels that hold next to nothing. It is also the whole of the stand-in for hatchling, so it stands alone."""

import tomllib
import zipfile
from pathlib import Path


def write_wheel(folder, name, version, *, requires=(), platform="any", files=None, commands=(), extras=()):
    name = name.replace("-", "_")
    record = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in extras] + [f"Requires-Dist: {line}" for line in requires]
    files = {
        **(files or {f"stub_{name}/first.py": "# A stub.", f"stub_{name}/second.py": "# A stub."}),
        f"{record}/METADATA": "\n".join(metadata) + "\n",
        f"{record}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-{platform}\n",
        f"{record}/entry_points.txt": "\n".join(["[console_scripts]", *commands]),
    }
    files[f"{record}/RECORD"] = "".join(f"{path},,{len(content)}\n" for path, content in files.items())
    files[f"{record}/RECORD"] += f"{record}/RECORD,,\n"
    path = Path(folder, f"{name}-{version}-py3-none-{platform}.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for inner, content in files.items():
            wheel.writestr(inner, content)
    return path


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    for_tests = [f"{line}; extra == 'test'" for line in project["optional-dependencies"]["test"]]
    return write_wheel(
        wheel_directory,
        project["name"],
        "0.1",
        requires=project["dependencies"] + for_tests,
        extras=["test"],
        files={"_editable_impl_lowmem_ui.pth": str(Path.cwd())},
        commands=[f"{name} = {target}" for name, target in project["scripts"].items()],
    ).name
