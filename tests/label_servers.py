"""Real servers on loopback, driven by MONAI Label's client, which is the one in Slicer. They need `make label`."""

import importlib
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import semiseg
from tests.studies import REORDERED_SEGMENTS, SWAPPED_CLASSES, THIN_SPACING, write_label
from tests.support import ROOT, read_nifti

pytest.importorskip("monailabel", reason="MONAI Label is in .venv-label")
client_module = importlib.import_module("monailabel.client")  # If it is there but broken, that is a failure.
requests = pytest.importorskip("requests")
ClientError = client_module.client.MONAILabelClientException
TIMEOUT_SECONDS = 600
# Python runs this in the server and in each process that it starts.
LOG_CONNECTIONS = """
import sys

def log(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname", "socket.bind"):
        with open(__file__ + ".log", "a") as file:
            print(event, [value for value in arguments if isinstance(value, (str, tuple))][:1], file=file)

sys.addaudithook(log)
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return result


class Slicer:
    """The requests behind the module's buttons."""

    def __init__(self, url, directory, model, process):
        self.url, self.directory, self.model, self.process = url, directory, model, process
        self.client = client_module.MONAILabelClient(url, str(directory), "user-xyz")

    def get_options(self, section):
        config = self.client.info()[section].get(self.model, {}).get("config", {})
        return {name: value[0] if isinstance(value, list) else value for name, value in config.items() if value != []}

    def submit(self, index, spacing=THIN_SPACING, segments=REORDERED_SEGMENTS, values=SWAPPED_CLASSES):
        label = write_label(self.directory / "submitted.nii.gz", index, spacing, values)
        self.client.save_label(f"s{index}", str(label), params={"label_info": segments})

    def segment_image(self, study):
        options = self.get_options("models") | {"result_extension": ".nrrd", "result_dtype": "uint8"}
        return self.client.infer(self.model, study, options)

    def start_training(self, epochs):
        self.client.train_start(self.model, self.get_options("trainers") | {"max_epochs": epochs})

    def train(self, epochs, expected="DONE"):
        self.start_training(epochs)
        wait_until(lambda: self.client.train_status()["status"] not in ("SUBMITTED", "RUNNING"))
        assert self.client.train_status()["status"] == expected, self.log
        return self.progress

    @property
    def progress(self):
        return self.client.info()["train_stats"][self.model]

    @property
    def log(self):
        return (self.directory / "server.log").read_text()

    def get_error_message(self, action, *arguments, **options):
        with pytest.raises(ClientError) as caught:
            action(*arguments, **options)
        return caught.value.msg


@contextmanager
def run_server(directory, model, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (directory / "site").mkdir(exist_ok=True)
    (directory / "site" / "sitecustomize.py").write_text(LOG_CONNECTIONS)
    environment = os.environ | {"PYTHONPATH": f"{directory / 'site'}{os.pathsep}{ROOT}", "HOME": str(directory)}
    with (directory / "server.log").open("w") as log:
        command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=directory)
    try:
        slicer = Slicer(f"http://127.0.0.1:{port}", directory, model, process)
        wait_until(lambda: "Uvicorn running" in slicer.log or process.poll() is not None)
        assert process.poll() is None, slicer.log
        yield slicer
    finally:
        process.terminate()
        process.wait(60)


def start_semiseg_app(directory, bundle, studies):
    return run_server(directory, "segmentation", "semiseg", "serve", bundle, "--studies", studies)


def start_stock_app(directory, bundle, studies):
    app = directory / "monaibundle"
    if not app.exists():
        shutil.copytree(Path(sys.prefix, "monailabel", "sample-apps", "monaibundle"), app)
        (app / "model").mkdir()
        (app / "model" / "custom").symlink_to(bundle)
    conf = ["--conf", "models", "custom", "--conf", "zoo_source", "ngc", "--conf", "sam2", "false"]
    start = ["monailabel.main", "start_server", "--app", app, "--studies", studies, "--host", "127.0.0.1"]
    return run_server(directory, "custom", *start, *conf)


def predict_with_inference_yaml(bundle, scan):
    return read_nifti(semiseg.predict(bundle, dataset_dir=scan) / scan.name)
