"""Record a release for the compatibility tests: `python -m tests.compat.record COMMIT`.

The commit is exported to a temporary folder, and this folder's requests run against its code there.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from llvmlite import binding

from tests.compat import models, recordings

HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    name = _git("rev-parse", "--short=7", f"{parser.parse_args().commit}^{{commit}}").decode().strip()
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, name)
        source.mkdir()
        subprocess.run(["tar", "-x"], input=_git("archive", name), cwd=source, check=True)
        shutil.copytree(HERE, source / "tests/compat", dirs_exist_ok=True)
        record(source, out)
        shutil.rmtree(HERE / name, ignore_errors=True)
        shutil.copytree(out, HERE / name)
    print(f"Recorded {HERE / name}.")


def record(source, out):
    """Run the code in `source`. Each step has a process of its own, as Numba reads its settings once."""
    out.mkdir()
    for step, lanes in [(record_in_process, 8), (record_served, 8), (confirm_in_process, 16)]:
        code = f"import sys; from tests.compat import record; record.run(record.{step.__name__}, sys.argv[1])"
        variables = {"PYTHONPATH": str(source), "NUMBA_CPU_FEATURES": cpu_features(lanes)}
        subprocess.run([sys.executable, "-c", code, out], cwd=source, env=os.environ | variables, check=True)


def cpu_features(lanes):
    """Numba's CPU features for kernels with vectors of 8 or 16 floats, which run on this CPU either way.

    The kernels choose their width, and with it the disk cache's layout, by looking for `+avx512f`. LLVM
    obeys the last mention of a feature, and splits the vectors that are too wide for what remains.
    """
    host = binding.get_host_cpu_features().flatten()
    return f"+avx512f,{host}" if lanes == 16 else host.replace("+avx512", "-avx512")


def run(step, out):
    import app

    assert Path(app.__file__).is_relative_to(Path.cwd()), "the checkout hides the release"
    with tempfile.TemporaryDirectory() as workspace:
        step(models.save_all(Path(workspace).resolve()), Path(out))


def record_in_process(workspace, out):
    from tests.compat import in_process, interface

    recordings.write(out, "interface", interface.describe(workspace))
    recordings.write(out, "protocols", in_process.protocols(workspace))
    recordings.write(out, "generators", in_process.generators(workspace))
    in_process.use_disk_cache(workspace, out / "disk_cache")
    recordings.write(out, "disk_cache", in_process.restore_disk_cache(workspace, out))


def record_served(workspace, out):
    from tests.compat import served

    served.train_router(workspace, out)
    served.save_registry(workspace, out)
    recordings.write(out, "served", served.restore(workspace, out))


def confirm_in_process(workspace, out):
    """Add this vector width's blocks to the disk cache, and check that no reply depends on the width."""
    from tests.compat import in_process

    in_process.use_disk_cache(workspace, out / "disk_cache")
    recordings.assert_unchanged(recordings.read(out, "protocols"), in_process.protocols(workspace))
    recordings.assert_unchanged(recordings.read(out, "generators"), in_process.generators(workspace))
    restored = in_process.restore_disk_cache(workspace, out)
    recordings.assert_unchanged(recordings.read(out, "disk_cache"), restored)


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=HERE.parents[1], check=True, stdout=subprocess.PIPE).stdout


if __name__ == "__main__":
    main()
