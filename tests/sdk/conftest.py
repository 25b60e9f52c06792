import subprocess
import sys

import pytest
from harness import BINARIES, ROOT, scripted


@pytest.fixture(scope="module")
def server():
    with scripted() as running:
        yield running


@pytest.fixture(scope="session")
def seeing_plan(tmp_path_factory):
    """The tiny model that takes images, with a random encoder."""
    folder = tmp_path_factory.mktemp("seeing")
    sizes = ["--layers=1", "--width=64", "--heads=2", "--hidden=64", "--outputs=256", "--type=Q8_0"]
    writer = [sys.executable, "-m", "tools.models.image_encoder", folder / "mmproj.gguf"]
    subprocess.run([*writer, *sizes], cwd=ROOT, check=True)
    model = [ROOT / "tests/fixtures/vision/qwen4exp-vision.gguf", "--vision", folder / "mmproj.gguf"]
    target = ["--gpu", "none", "--ctx", "512", "--chunk", "64", "--precision", "float", "-o", folder / "plan.sp"]
    subprocess.run([BINARIES / "stratac", "build", *model, *target], check=True)
    return folder / "plan.sp"
