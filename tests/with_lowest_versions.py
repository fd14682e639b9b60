"""Run as a program: tests the package on the lowest versions that pyproject.toml allows, in a venv of their own.

The frameworks' extras are left out: their old releases take several GB.
"""

import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # comes with pytest

ROOT = Path(__file__).parent.parent
HOME = ROOT / ".venv-interop" / "lowest"
EXTRAS = ("pyarrow", "h5py", "dask", "remote")
TEST_TOOLS = ("pytest", "hypothesis")
TESTS = (
    "tests/cli",
    "tests/compatibility/test_stored.py",
    "tests/building/test_build.py",
    "tests/building/test_faults.py",
    "tests/formats/test_commands.py",
    "tests/formats/test_hdf5.py",
    "tests/storage/remote/test_downloads.py",
    "tests/inputs/test_inputs.py",
    "tests/inputs/test_sources.py",
    "tests/tokenizer/test_encoder.py",
)
NEED_MORE_LIBRARIES = ("tables_in_memory", "example_model", "loads_with_transformers")
SLOW = ("the_demo", "killed_at_20", "killed_before_each", "eight_ranks")


def lowest(declared):
    requirement = Requirement(declared)
    (bound,) = (clause.version for clause in requirement.specifier if clause.operator == ">=")
    requirement.specifier = SpecifierSet(f"=={bound}")
    return str(requirement)


def run(*command):
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + [line for extra in EXTRAS for line in project["optional-dependencies"][extra]]
    python = HOME / "bin" / "python"
    run(sys.executable, "-m", "venv", HOME)
    run(python, "-m", "pip", "install", "-q", "-e", ".", *map(lowest, declared), *TEST_TOOLS)
    run(python, "-m", "pytest", "-q", *TESTS, "-k", f"not ({' or '.join(NEED_MORE_LIBRARIES + SLOW)})", *sys.argv[1:])
