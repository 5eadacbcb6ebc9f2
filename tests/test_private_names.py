"""The private names of other libraries that Feedline cannot do without. A release that drops one fails here, by name.

Their files are read and not imported, which for the frameworks would take many seconds.
"""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# By the file that has them, below the folder that its library is installed in.
PRIVATE = {
    "accelerate/accelerator.py": "_prepare_device_mesh",
    "accelerate/state.py": "_add_dataloader _remove_dataloader",
    "cloudpickle/cloudpickle.py": (
        "_DYNAMIC_CLASS_TRACKER_BY_CLASS _DYNAMIC_CLASS_TRACKER_BY_ID _make_skeleton_class _make_skeleton_enum"
    ),
    "ctypes/__init__.py": "_SimpleCData",
    "datasets/arrow_dataset.py": "_fingerprint",
    "datasets/iterable_dataset.py": "_epoch _formatting _init_state_dict _starting_state_dict",
    "keras/src/trainers/epoch_iterator.py": "_enumerate_iterator _num_batches",
    "keras/src/trainers/trainer.py": "_initial_epoch",
    "lightning/pytorch/loops/fit_loop.py": "_combined_loader _data_fetcher",
    "lightning/pytorch/utilities/data.py": "_dataloader_init_kwargs_resolve_sampler",
    "multiprocessing/reduction.py": "_extra_reducers",
    "multiprocessing/sharedctypes.py": "_wrapper",
    "multiprocessing/synchronize.py": "_semlock",
    "torch/_C/__init__.pyi": "_C _base _cdata _storage_Use_Count",
    "torch/multiprocessing/reductions.py": (
        "_internal _new_shared_fd_cpu _new_shared_filename_cpu _share_fd_cpu_ _share_filename_cpu_ _untyped_storage"
    ),
    "torch/utils/_pytree.py": "tree_leaves",
    "torch/utils/data/_utils/collate.py": "collate_tensor_fn default_collate default_collate_fn_map",
    "torch/utils/data/_utils/pin_memory.py": "pin_memory",
    "torch/utils/data/_utils/worker.py": "WorkerInfo _generate_state _worker_info",
    "transformers/trainer.py": (
        "_get_collator_with_removed_columns _get_dataloader _get_output_dir _init_training_state _load_rng_state "
        "_run_epoch _save_checkpoint"
    ),
}
# Python documents these.
PUBLIC = {"_asdict", "_exit", "_field_defaults", "_fields", "_getframe", "_is_gil_enabled", "_make", "_replace"}


def is_private(name):
    return bool(re.match("_[A-Za-z]", name))


def defined_by(part):
    match part:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            return name
        case ast.Attribute(ast.Name("self"), name, ast.Store()):
            return name


def looked_up_by(part):
    match part:
        case ast.Attribute(_, name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
            return [name] if is_private(name) else []
        case ast.ImportFrom(module, names) if not module.startswith("feedline"):
            return [alias.name for alias in names if any(map(is_private, [*module.split("."), alias.name]))]
    return []


@pytest.mark.parametrize("file", PRIVATE)
def test_the_library_still_has_them(file):
    library = file.partition("/")[0]
    if (installed := find_spec(library)) is None:
        pytest.skip(f"{library} is not installed")
    path = Path(installed.origin).parents[1] / file
    words = set(re.findall(r"\w+", f"{file} {path.read_text()}")) if path.exists() else set()
    missing = sorted(set(PRIVATE[file].split()) - words)
    assert not missing, f"Feedline uses {missing} of {file}, which this version of {library} does not have"


def test_the_source_uses_no_others():
    paths = [path for folder in ("dataset", "iterators", "formats") for path in (ROOT / folder).rglob("*.py")]
    known, used = PUBLIC | set(re.findall(r"\w+", str(PRIVATE))), set()
    for path in paths:
        for part in ast.walk(ast.parse(path.read_text())):
            known.add(defined_by(part))
            used.update((path.name, name) for name in looked_up_by(part))
    unlisted = {(file, name) for file, name in used if name not in known}
    assert not unlisted, "Use a public name, or else list the private one in PRIVATE"
