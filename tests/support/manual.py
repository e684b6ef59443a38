"""Runs a page of the manual, in a folder with small stand-ins for the files that it names."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from tests.support.onnx_helpers import parse
from tests.support.toy_decoders import toy_folder, write_encoder

IMPORTS = "import numpy as np\nimport anydnn\nfrom anydnn import ops\n"
CLASSIFIER = """
<ir_version: 9, opset_import: ["": 18]>
classifier (float[batch, 3, 224, 224] pixel_values) => (float[batch, 1000] logits) {
    [conv1] features = Conv <strides = [32, 32]> (pixel_values, filters)
    active = Relu(features)
    pooled = GlobalAveragePool(active)
    flat = Flatten(pooled)
    [fc] logits = Gemm <transB = 1> (flat, head)
}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shell_lines(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def write_stand_ins():
    random, model = np.random.default_rng(0), onnx.parser.parse_model(CLASSIFIER)
    model.graph.node[-1].input[1] = "fc.weight"
    for name, shape in {"filters": (8, 3, 2, 2), "fc.weight": (1000, 8)}.items():
        weights = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    for name in ("model.onnx", "resnet50.onnx"):
        onnx.save(model, name)
    toy_folder(Path("chat-model"))
    write_encoder(Path("encoder"), "float[b, t, 8] states", "states = Identity(x)")
    np.save("input.npy", np.zeros((1, 3, 224, 224), np.float32))
    Path("labels.txt").write_text("".join(f"thing {number}\n" for number in range(1000)))
    Image.new("RGB", (40, 30), "red").save("photo.jpg")
    for name in ("cat", "dog"):
        Path("photos", name).mkdir(parents=True)
        for number in range(3):
            shutil.copy("photo.jpg", f"photos/{name}/{number}.jpg")
    write_training_data()


def write_training_data():
    for name in ("held-out", "houses/all", "scenes/images"):
        shutil.copytree("photos" if name == "held-out" else "photos/cat", name)
    prices = "".join(f"all/{number}.jpg,{number}99999.5\n" for number in range(3))
    Path("houses/metadata.csv").write_text(f"file_name,price\n{prices}")
    Path("scenes/masks").mkdir()
    for number in range(3):
        Image.new("L", (40, 30), number).save(f"scenes/masks/{number}.png")
    graph = "g (float[n, 3, 8, 8] x) => (float[n, 5, 8, 8] y) { y = Conv(x, w) }"
    onnx.save(parse(graph, w=np.ones((5, 3, 1, 1), np.float32)), "segmenter.onnx")
    Path("reviews.csv").write_text("text,label\n" + "fine,good\nawful,bad\n" * 2)
    turns = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "yes"}]
    Path("dialogues.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 3)
    np.savez("data.npz", x=np.zeros((3, 3, 224, 224), np.float32), labels=["a", "b", "a"])


def _stand_in_for(words):
    return "chat-model" if "chat" in words else "encoder" if "--text" in words else "model.onnx"


def run_page(page, command):
    """Its shell lines that call `anydnn`; then its Python blocks, in order in one process."""
    write_stand_ins()
    for words in shell_lines(page):
        if words[:2] == ["anydnn", "exec"]:  # It would take this process's place.
            Path("app.py").write_text(
                "from onnxruntime import *; InferenceSession('model.onnx').model"
            )
            words = [sys.executable if word == "python" else word for word in words]
            subprocess.run([sys.executable, "-m", *words], check=True)
        elif "anydnn" in words[:1] + words[3:4] * (words[0] == "mpiexec"):
            line = shlex.join(words[words.index("anydnn") + 1 :])
            with pytest.MonkeyPatch.context() as patch:
                if line.startswith("cache"):
                    patch.setenv("ANYDNN_CACHE_DIR", "cache")
                patch.setattr(sys, "stdin", io.StringIO("hello\n"))
                status, _, errors = command(re.sub(r"hf://\S+", _stand_in_for(words), line))
            assert status == 0, f"{line}: {errors}"
    if code := "\n".join(blocks(page, "python")):
        Path("page.py").write_text(IMPORTS + code)
        done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
