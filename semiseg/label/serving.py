"""`semiseg serve`: starts MONAI Label's server with semiseg's app."""

import json
import os
import tempfile
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Annotated

from pydantic import Field

from common.base.errors import InputError
from common.base.validation import PositiveInt, StrictModel
from common.schemas.results import RUNS_DIRECTORY
from semiseg.label.classes import read_class_names
from semiseg.label.model import ServedModel
from semiseg.label.studies import Studies

LOOPBACK = "127.0.0.1"
APP_DIRECTORY = Path(RUNS_DIRECTORY, "monai-label")


class _Address(StrictModel):
    host: Annotated[str, Field(min_length=1)]
    port: Annotated[PositiveInt, Field(le=65535)]


def serve(
    bundle: str | PathLike[str], studies: str | PathLike[str], host: str = LOOPBACK, port: int | str = 8000
) -> None:
    """Serve a bundle to MONAI Label clients until the process is stopped.

    Args:
        bundle: The bundle's directory.
        studies: The directory of scans. Their labels are in labels/final.
        host: The address to listen on. The server has no authentication.
        port: The port to listen on.
    """
    address = _Address.validate_values({"host": host, "port": port})
    bundle_root, root = Path(bundle).expanduser().resolve(), Path(studies).expanduser().resolve()
    read_class_names(bundle_root)
    cases, errors = Studies(root).list_cases()
    if (served := ServedModel(bundle_root)).weights_path.exists():
        served.get_current()
    if not find_spec("monailabel"):
        raise InputError(
            "MONAI Label needs a separate environment. In semiseg's checkout, run `make label`, "
            "then use .venv-label/bin/semiseg."
        )
    del served  # The app loads the model again.

    app_directory = bundle_root / APP_DIRECTORY
    app_directory.mkdir(parents=True, exist_ok=True)
    (app_directory / "main.py").write_text("from semiseg.label.app import App\n", encoding="utf-8")
    # MONAI Label reads these as it is imported, here and in each training process.
    os.environ.setdefault("PYTHONPATH", str(app_directory))
    os.environ["MONAI_LABEL_APP_DIR"] = str(app_directory)
    os.environ["MONAI_LABEL_APP_CONF"] = json.dumps({"bundle": str(bundle_root)})
    os.environ["MONAI_LABEL_STUDIES"] = str(root)
    os.environ["MONAI_LABEL_SERVER_PORT"] = str(address.port)

    import uvicorn
    from monailabel.config import settings
    from monailabel.utils.others.generic import init_log_config

    from semiseg.label.web import OriginCheckMiddleware

    if settings.MONAI_LABEL_AUTH_ENABLE:
        raise InputError("MONAI_LABEL_AUTH_ENABLE is set, but this server has no authentication. Use a reverse proxy.")

    print(*(f"Left out: {error}.\n" for error in errors), sep="", end="")
    print(f"Serving {len(cases)} studies, {sum(bool(case.label) for case in cases)} of them labelled.", flush=True)
    if address.host not in (LOOPBACK, "localhost", "::1"):
        print(f"There is no authentication: any client of {address.host} can read scans and change labels.")
    log_config = init_log_config(None, str(app_directory), "app.log")
    # MONAI Label leaves temporary files, such as dataset archives, so they get a directory that is removed at exit.
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        application = OriginCheckMiddleware(address.host)
        uvicorn.run(application, host=address.host, port=address.port, log_config=log_config, access_log=False)
    tempfile.tempdir = None
