"""The wheel holds the whole package, and runs the demo away from the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
WITHOUT_DEV_TOOLS = """
import sys
sys.modules.update(nbdev=None, fastcore=None, execnb=None, pytest=None)
import offpolicy_nb.cli.main as cli
assert cli.__file__.startswith(sys.argv[1]), cli.__file__
cli.main(["demo", "--json"])
"""


def test_the_wheel_runs_the_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "offpolicy_nb", source / "offpolicy_nb")
    for name in ("pyproject.toml", "README.md", "settings.ini"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert list(site.glob("*.data/data/share/offpolicy_nb/settings.ini"))
    assert (site / "offpolicy_nb/py.typed").exists()

    run = [sys.executable, "-c", WITHOUT_DEV_TOOLS, site]
    demo = json.loads(subprocess.check_output(run, cwd=site))
    low, high = demo["interval"]
    assert demo["logger_value"] < low < demo["true_value"] < high
    assert demo["naive_claim"] > 2 > demo["naive_true_value"]
    assert (site / "offpolicy_demo.png").read_bytes().startswith(b"\x89PNG")
