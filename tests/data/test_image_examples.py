import re
import runpy

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import flatgrad as fg
from tests.support import ROOT


def test_the_dice_loss_segments_held_out_images(capsys):
    runpy.run_path(str(ROOT / "examples" / "segmentation.py"), run_name="__main__")
    assert float(re.search(r"held-out images: ([\d.]+)", capsys.readouterr().out)[1]) > 0.9


@pytest.mark.thorough
def test_a_pretrained_resnet_is_fine_tuned_on_a_folder(tmp_path, monkeypatch, capsys):
    pytest.importorskip("timm")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The weights cannot be downloaded: {error}")
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for index, (top, left) in enumerate(rng.integers(120, size=(20, 2))):
            Image.fromarray(photo[top : top + 300, left : left + 400]).resize((80, 60)).save(folder / f"{index}.jpg")
    runpy.run_path(str(ROOT / "examples" / "fine_tune_resnet.py"))["main"]("photos", size=64, epochs=3)
    assert "8 held-out photos: 100.0%" in capsys.readouterr().out
    net, temples = fg.load("resnet.zip"), fg.ImageFolder("photos/temple")
    assert {net.metadata["class_names"][index] for index in net.predict(temples).argmax(1)} == {"temple"}
