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

from tests.compat import models, recordings
from tests.compat.recordings import HERE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    name = _git("rev-parse", "--short=7", f"{parser.parse_args().commit}^{{commit}}").decode().strip()
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, name)
        source.mkdir()
        subprocess.run(["tar", "-x"], input=_git("archive", name), cwd=source, check=True)
        shutil.copytree(HERE, source / "tests/compat", dirs_exist_ok=True)
        code = "import sys; from tests.compat.record import record; record(sys.argv[1])"
        variables = os.environ | {"PYTHONPATH": str(source)}
        subprocess.run([sys.executable, "-c", code, out], cwd=source, env=variables, check=True)
        shutil.move(out / "fields.json", HERE / "fields.json")  # the latest release has all earlier fields
        shutil.rmtree(HERE / name, ignore_errors=True)
        shutil.copytree(out, HERE / name)
    print(f"Recorded {HERE / name}.")


def record(folder):
    """Write what the code in the working folder stores and replies."""
    import app
    from app.sources import cache_folder
    from tests.compat import in_process, served

    assert Path(app.__file__).is_relative_to(Path.cwd()), "the checkout hides the release"
    (out := Path(folder)).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        workspace = models.save_all(Path(scratch).resolve())
        recordings.write(out, "fields", in_process.protocols(workspace))
        in_process.use_experts(workspace)
        usage = cache_folder("weights").glob("*/expert_usage.json")
        shutil.copyfile(max(usage, key=os.path.getmtime), out / "expert_usage.json")
        served.train_router(workspace, out)
        served.save_state(workspace, out)
        recordings.write(out, "served", served.comparable(served.restore(workspace, out)))


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=HERE.parents[1], check=True, stdout=subprocess.PIPE).stdout


if __name__ == "__main__":
    main()
