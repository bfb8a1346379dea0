"""What is declared is what is used, and a wheel carries all that the package needs."""

import ast
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import ehrbert

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
REQUIRED = list(map(Requirement, PROJECT["dependencies"]))
OPTIONAL = [
    Requirement(text)
    for extra, texts in PROJECT["optional-dependencies"].items()
    if extra not in ("test", "dev")
    for text in texts
]
LOADED_BY_OTHERS = {"python-calamine"}  # pandas reads xlsx with it


def names(requirements):
    return {canonicalize_name(requirement.name) for requirement in requirements}


def imported():
    """The distributions that the package's import statements name."""
    modules, providers = set(), packages_distributions()
    for path in ROOT.glob("ehrbert/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"ehrbert"}
    return {canonicalize_name(providers.get(package, [package])[0]) for package in packages}


def test_each_import_is_declared_and_each_dependency_is_used():
    used = imported()
    assert used - names(REQUIRED + OPTIONAL) == set()
    assert names(REQUIRED) - used - LOADED_BY_OTHERS == set()


def test_each_dependency_has_a_lower_bound_that_admits_its_tested_version():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    tested = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines[1:])}
    for requirement in REQUIRED:
        assert ">=" in str(requirement.specifier), requirement
        assert tested[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_package_and_the_citation_are_of_this_version():
    assert ehrbert.__version__ == PROJECT["version"]
    assert f"\nversion: {PROJECT['version']}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")


def test_the_wheel_carries_every_file_of_the_package(tmp_path):
    package = shutil.copytree(
        ROOT / "ehrbert", tmp_path / "ehrbert", ignore=shutil.ignore_patterns("__pycache__", ".*")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        carried = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert carried == {path.relative_to(tmp_path).as_posix() for path in package.rglob("*") if path.is_file()}
    assert "ehrbert/py.typed" in carried
