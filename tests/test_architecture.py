import ast
import re

from tests.support import ROOT

SOURCE = ROOT / "src" / "maskloom"


def module_order():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## Modules")[1].split("\n## ")[0]
    return [name for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall(r"`(\w+)`", cell)]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}:{node.lineno}: a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("maskloom."))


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
