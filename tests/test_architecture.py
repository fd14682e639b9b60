import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

from tests.support import ROOT

SOURCE = ROOT / "src" / "maskloom"


def module_order():
    table = (ROOT / "docs" / "reference" / "architecture.md").read_text().split("## Modules")[1].split("\n## ")[0]
    return [name for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall(r"`(\w+)`", cell)]


def imported_names(path):
    """Dotted, wherever in the file they are imported."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}:{node.lineno}: a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_modules(path):
    return [name.split(".")[1] for name in imported_names(path) if name.startswith("maskloom.")]


def file_of(name):
    """The source file that a dotted name comes from."""
    path = SOURCE.joinpath(*name.split(".")[1:])
    for candidate in (path.with_suffix(".py"), path / "__init__.py", path.parent.with_suffix(".py")):
        if candidate.exists():
            return candidate
    return path.parent / "__init__.py"


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_a_module_imports_only_from_those_above_it():
    order, wrong = module_order(), []
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if not own.startswith("__"):
            below = order[order.index(own) + 1 :]
            wrong += [f"{path.relative_to(SOURCE)} imports {name}" for name in imported_modules(path) if name in below]
    assert wrong == []


def test_the_table_lists_every_module_once():
    modules = [path.stem for path in SOURCE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()]
    assert sorted(module_order()) == sorted(name for name in modules if not name.startswith("__"))


def test_no_files_import_each_other_in_a_circle():
    imports = {
        path: {file_of(name) for name in imported_names(path) if name.startswith("maskloom.")}
        for path in SOURCE.rglob("*.py")
    }
    assert all(file in imports for files in imports.values() for file in files)
    TopologicalSorter(imports).prepare()  # raises, naming the circle


def test_no_two_files_and_no_two_classes_share_a_name():
    paths = list(SOURCE.rglob("*.py"))
    assert repeated(path.name for path in paths) == ["__init__.py"]
    nodes = [node for path in paths for node in ast.parse(path.read_text()).body]
    assert repeated(node.name for node in nodes if isinstance(node, ast.ClassDef)) == []


def test_the_stream_is_pure_and_only_integrations_know_the_hosts():
    for path in (SOURCE / "stream").glob("*.py"):
        roots = {name.split(".")[0] for name in imported_names(path)}
        assert not roots & {"threading", "concurrent", "multiprocessing", "torch", "jax", "paddle"}, path
    hosts = re.compile(
        r"_getframe|get_worker_info|torch\.utils\.data|torchdata|fit_loop|accelerate\.(state|data_loader)"
    )
    knowing = {path.relative_to(SOURCE).parts[0] for path in SOURCE.rglob("*.py") if hosts.search(path.read_text())}
    assert knowing == {"integrations"}
