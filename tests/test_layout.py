"""Each part of the source imports only the parts before it, and importing Feedline stays light."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {"formats": "feedline.formats", "iterators": "feedline.iterators", "dataset": "feedline"}
# Lowest first. "*" stands for the folder's modules that are not named.
LAYERS = {
    "formats": "errors arguments _native _jpeg kernels columns pickling storage records example images * csv",
    "iterators": "runtime plans checkpoints workers stages *",
    "dataset": (
        "_wording _operators _sources _explain _left_out _signatures _dataset _files _loader _profile reader * "
        "integrations _cli __main__"
    ),
}
ORDER = [(folder, part) for folder, parts in LAYERS.items() for part in parts.split()]
# Methods of `Dataset` whose work is done above it. They import it when they are called.
CALLED_UPWARDS = {"feedline._files.write_parquet", "feedline._files.write_tfrecords", "feedline.reader._conversion"}
FOR_ANNOTATIONS = {("dataset/_sources/lane_shares.py", "feedline._dataset")}
SOURCES = sorted(path.relative_to(ROOT) for folder in LAYERS for path in (ROOT / folder).rglob("*.py"))


def imports_of(path):
    for statement in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            assert not statement.level, f"{path} has a relative import"
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


def height(folder, part):
    return ORDER.index((folder, part if part in LAYERS[folder].split() else "*"))


def height_of_import(name):
    folder = next(folder for folder, package in PACKAGES.items() if name.startswith(f"{package}."))
    return height(folder, name.removeprefix(f"{PACKAGES[folder]}.").partition(".")[0])


def test_each_part_imports_only_those_before_it():
    ours = [(path, name) for path in SOURCES for name in imports_of(path) if name.startswith("feedline.")]
    upwards = {
        (path.as_posix(), name.rpartition(".")[0])
        for path, name in ours
        if height_of_import(name) > height(path.parts[0], path.parts[1].removesuffix(".py"))
    }
    assert upwards == {("dataset/_dataset.py", name) for name in CALLED_UPWARDS} | FOR_ANNOTATIONS


@pytest.mark.parametrize("folder", LAYERS)
def test_few_modules_lie_directly_in_a_folder(folder):
    assert 0 < len(list((ROOT / folder).glob("*.py"))) <= 20


def test_each_package_says_what_lives_there_and_is_installed():
    project = (ROOT / "pyproject.toml").read_text()
    for folder in {path.parent for path in SOURCES}:
        assert ast.get_docstring(ast.parse((ROOT / folder / "__init__.py").read_text())), folder
        assert f'"{".".join([PACKAGES[folder.parts[0]], *folder.parts[1:]])}"' in project


def test_the_tests_mirror_the_source():
    packages = {path.parent.as_posix().replace("/_", "/") for path in SOURCES}
    tested = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert {folder.as_posix() for folder in tested if folder.parts[:1] and folder.parts[0] in LAYERS} <= packages


def test_importing_loads_nothing_heavy_and_uses_the_native_kernels(run_python):
    script = """
        import sys, feedline
        print(feedline.formats.kernels.NATIVE, *{name.partition(".")[0] for name in sys.modules})
    """
    native, *modules = run_python(script, env={"FEEDLINE_KERNELS": ""}).stdout.split()
    assert native == "True"
    assert not {"pyarrow", "torch", "tensorflow", "pandas", "PIL", "ray", "cloudpickle", "google"} & set(modules)


def test_a_class_name_has_one_meaning():
    bodies = [statement for path in SOURCES for statement in ast.parse((ROOT / path).read_text()).body]
    names = Counter(each.name for each in bodies if isinstance(each, ast.ClassDef) and not each.name.startswith("_"))
    # Both are public, and one is the other for torch.
    assert [name for name, count in names.items() if count > 1] == ["DataLoader"]
