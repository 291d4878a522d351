"""The allow-list of the server's endpoints and their parameters. Other parameters are ignored.

MONAI Label's own handlers merge a client's parameters into their request, where `image` is a path, `bundle_path` joins
PYTHONPATH and `gpus` is an environment variable. The handlers here pass on only the validated values.
They are coroutines, like MONAI Label's, so that one thread serves all requests in sequence.
"""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal

from fastapi import APIRouter, BackgroundTasks, Form, UploadFile
from fastapi.responses import RedirectResponse
from monailabel.endpoints import activelearning, datastore, infer, info, logs, session, train
from monailabel.interfaces.utils.app import app_instance

from common.base.errors import InputError
from common.base.validation import PositiveInt, StrictModel
from semiseg.label.app import MODEL_NAME
from semiseg.label.progress import DEFAULT_EPOCHS
from semiseg.label.uploads import save_upload

JsonForm = Annotated[str, Form()]

# The handlers of MONAI Label whose parameters are only numbers, flags, dictionary keys or stored annotations.
STOCK_ENDPOINTS = (
    ("GET", "/info/", info.api_app_info),
    ("GET", "/logs/", logs.api_get_logs),
    ("GET", "/train/", train.api_status),
    ("DELETE", "/train/", train.api_stop),
    ("GET", "/datastore/", datastore.api_datastore),
    ("DELETE", "/datastore/", datastore.api_remove_image),
    ("GET", "/datastore/dataset", datastore.api_download_dataset),
    ("HEAD", "/datastore/image", datastore.api_check_image),
    ("GET", "/datastore/image", datastore.api_download_image),
    ("DELETE", "/datastore/image", datastore.api_remove_image),
    ("GET", "/datastore/image/info", datastore.api_get_image_info),
    ("HEAD", "/datastore/label", datastore.api_check_label),
    ("GET", "/datastore/label", datastore.api_download_label),
    ("DELETE", "/datastore/label", datastore.api_remove_label),
    ("GET", "/datastore/label/info", datastore.api_get_label_info),
    ("PUT", "/datastore/label/info", datastore.api_put_label_info),
    ("PUT", "/datastore/updatelabelinfo", datastore.api_update_label_info),
)

router = APIRouter()
for method, path, handler in STOCK_ENDPOINTS:
    router.add_api_route(path, handler, methods=[method])


class _ClientParameters(StrictModel):
    client_id: str | None = None


class _TrainingParameters(StrictModel):
    max_epochs: PositiveInt = DEFAULT_EPOCHS


class _InferenceParameters(StrictModel):
    result_extension: Literal[".nii.gz", ".nii", ".nrrd", ".mha"] = ".nii.gz"
    save_label: bool = False
    label_tag: str = "original"


@router.get("/")
async def redirect_to_info() -> RedirectResponse:
    return RedirectResponse("info/")


@router.post("/activelearning/{strategy}")
async def select_sample(strategy: str, params: dict[str, Any] | None = None) -> Any:
    return activelearning.sample(strategy, _select_parameters(_ClientParameters, params or {}))


@router.post("/train/")
async def train_all_models(params: dict[str, Any] | None = None, run_sync: bool = False) -> Any:
    params = params or {}
    model_params = params[MODEL_NAME] if isinstance(params.get(MODEL_NAME), dict) else {}
    return train.run(_select_parameters(_TrainingParameters, model_params | params), run_sync)


@router.post("/train/{model}")
async def train_model(
    model: str, params: dict[str, Any] | None = None, run_sync: bool = False, enqueue: bool = False
) -> Any:
    if model != MODEL_NAME:
        raise InputError(f"model: expected {MODEL_NAME}, got {model!r}")
    return train.run_model(MODEL_NAME, _select_parameters(_TrainingParameters, params or {}), run_sync, enqueue)


@router.post("/infer/{model}")
async def run_inference(
    background_tasks: BackgroundTasks,
    model: str,
    image: str = "",
    session_id: str = "",
    params: JsonForm = "{}",
    file: UploadFile | None = None,
    output: Literal["image", "json", "all"] = "all",
) -> Any:
    """Segment the scan of `session_id`, or else the uploaded `file`, or else the study `image`."""
    app, request = app_instance(), _select_parameters(_InferenceParameters, _parse_object(params))
    with ExitStack() as uploads:
        if session_id:
            image = scan = _find_session(session_id).image
        elif file:
            image = scan = str(uploads.enter_context(save_upload(file.filename, file.file)))
        else:
            scan = str(app.datastore().get_scan_path(image))
        result = app.infer(request | {"model": model, "image": image, "scan": scan})
    return infer.send_response(app.datastore(), result, output, background_tasks)


@router.put("/datastore/")
@router.put("/datastore/image")
async def add_image(file: UploadFile, image: str = "", params: JsonForm = "{}") -> Any:
    # Slicer uses stored values, such as `id` and `checksum`, when it downloads the study.
    image_info = _select_parameters(_ClientParameters, _parse_object(params))
    with save_upload(file.filename, file.file) as scan:
        name = image or PureWindowsPath(file.filename or "").name[: -len("".join(scan.suffixes))]
        return {"image": app_instance().datastore().add_image(name, str(scan), image_info)}


@router.put("/datastore/label")
async def save_label(label: UploadFile, image: str, tag: str = "", params: JsonForm = "{}") -> Any:
    with save_upload(label.filename, label.file) as label_path:
        label_id = app_instance().datastore().save_label(image, str(label_path), tag or "final", _parse_object(params))
    return {"image": image, "label": label_id}


@router.put("/session/")
async def create_session(files: list[UploadFile], expiry: int = 0) -> Any:
    if len(files) != 1:
        raise InputError(f"files: expected one scan, got {len(files)} files")
    with save_upload(files[0].filename, files[0].file) as scan:
        session_id, session_info = app_instance().sessions().add_session(str(scan), expiry)
    return {"session_id": session_id, "session_info": session_info.to_json()}


@router.get("/session/{session_id}")
async def get_session(session_id: str, update_ts: bool = False, image: bool = False) -> Any:
    return session.get_session(_find_session(session_id).name, update_ts, image)


@router.delete("/session/{session_id}")
async def remove_session(session_id: str) -> Any:
    return session.remove_session(_find_session(session_id).name)


def _find_session(session_id: str) -> Any:
    """MONAI Label joins `session_id` to the session directory, so it must be the name of an entry there."""
    sessions = app_instance().sessions()
    is_stored = any(entry.name == session_id for entry in Path(sessions.store_path).glob("*"))
    if not (is_stored and (session_info := sessions.get_session(session_id, update_ts=True))):
        raise InputError(f"There is no session {session_id!r}, or it has expired. Upload the scan again.")
    return session_info


def _parse_object(params: str) -> dict[str, Any]:
    try:
        values = json.loads(params)
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise InputError(f"params: expected a JSON object, got {params[:100]!r}")
    return values


def _select_parameters(schema: type[StrictModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated `values` of the fields of `schema`, with defaults for those that are missing or null."""
    selected = {name: values[name] for name in schema.model_fields if values.get(name) is not None}
    return schema.validate_values(selected).model_dump()
