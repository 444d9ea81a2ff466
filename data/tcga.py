"""Fetches a TCGA project's slide manifest and outcomes from the GDC, and verifies the downloads.

    python data/tcga.py --project=COAD --out=DIR

The first call writes DIR/manifest.txt and DIR/clinical.csv and prints the `gdc-client` command
that downloads the slides. Later calls use no network: they verify sizes and MD5 checksums.
"""

import dataclasses
import hashlib
import http.client
import itertools
import json
import logging
import shlex
import sys
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import sleep
from typing import Any

import pandas as pd
from absl import flags

from dcmil_jax.errors import InputError
from dcmil_jax.runtime import files
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.threads import get_thread_count, map_in_threads

API_URL = "https://api.gdc.cancer.gov"
_PAGE_SIZE = 200
_RETRY_DELAYS_S = (1, 2, 4, 8, 16)
_MAX_RETRY_DELAY_S = 120
_TIMEOUT_S = 120
_MAX_HASH_THREADS = 8
_MANIFEST_COLUMNS_BY_FIELD = {
    "file_id": "id",
    "file_name": "filename",
    "md5sum": "md5",
    "file_size": "size",
    "state": "state",
}
# The key in tcga.json of the [size, modification time, MD5] of each verified file, by file id.
_VERIFIED_FILES_KEY = "sound"

logger = logging.getLogger(__name__)


def _post_json(url: str, query: Mapping[str, Any]) -> Any:
    """Returns the JSON response. Retries connection errors, HTTP 429 and 5xx with backoff."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(query).encode(), headers)
    for attempt_index in itertools.count():
        retry_after = ""
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                cause, retry_after = str(error), error.headers.get("Retry-After", "")
                if error.code != 429 and error.code < 500:
                    raise InputError(f"{url} returned {cause}: {error.read(200)!r}") from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = str(error)
        if attempt_index == len(_RETRY_DELAYS_S):
            raise InputError(f"{url} failed {attempt_index + 1} times ({cause}). Retry later.")
        delay_s = _RETRY_DELAYS_S[attempt_index]
        if retry_after.isdecimal():
            delay_s = min(int(retry_after), _MAX_RETRY_DELAY_S)
        logger.warning("%s failed (%s). Retrying in %d s.", url, cause, delay_s)
        sleep(delay_s)


def _fetch_records(
    url: str, id_field: str, filters: Mapping[str, str], **parameters: str
) -> list[Any]:
    """Returns all records whose fields equal `filters`. Sorting by id makes pagination stable."""
    terms = [
        {"op": "in", "content": {"field": field, "value": [value]}}
        for field, value in filters.items()
    ]
    query = {
        "filters": {"op": "and", "content": terms},
        "sort": f"{id_field}:asc",
        "format": "JSON",
        "size": _PAGE_SIZE,
        **parameters,
    }
    records: list[Any] = []
    reported_totals = set()
    while True:
        page = _post_json(url, query | {"from": len(records)})["data"]
        records += page["hits"]
        reported_totals.add(page["pagination"]["total"])
        if not page["hits"] or len(records) >= max(reported_totals):
            break
    distinct_count = len({record[id_field] for record in records})
    if reported_totals != {distinct_count}:
        raise InputError(
            f"{url} reported {max(reported_totals)} records and returned {distinct_count} distinct "
            "ones, or its total changed between pages. Retry later."
        )
    if not records:
        raise InputError(f"{url} has no record with {dict(filters)}. Check --project.")
    return records


def _fetch_manifest(api_url: str, project: str) -> pd.DataFrame:
    filters = {
        "cases.project.project_id": project,
        "data_type": "Slide Image",
        "experimental_strategy": "Diagnostic Slide",
    }
    fields = ",".join(_MANIFEST_COLUMNS_BY_FIELD)
    return pd.DataFrame(
        {column: record[field] for field, column in _MANIFEST_COLUMNS_BY_FIELD.items()}
        for record in _fetch_records(f"{api_url}/files", "file_id", filters, fields=fields)
    )


def _fetch_clinical_table(api_url: str, project: str) -> pd.DataFrame:
    cases = _fetch_records(
        f"{api_url}/cases",
        "case_id",
        {"project.project_id": project},
        fields="case_id,submitter_id",
        expand="demographic,diagnoses,follow_ups",
    )
    return pd.DataFrame(map(_parse_case, cases), dtype=object).sort_values("patient_id")


def _parse_case(case: Mapping[str, Any]) -> dict[str, Any]:
    """Returns one row. Its follow-up is the latest contact in any diagnosis or follow-up record."""
    demographic, diagnoses = case.get("demographic") or {}, case.get("diagnoses") or []
    contact_days = [diagnosis.get("days_to_last_follow_up") for diagnosis in diagnoses]
    contact_days += [visit.get("days_to_follow_up") for visit in case.get("follow_ups") or []]
    last_contact_day = max((day for day in contact_days if day is not None), default=None)
    return {
        "patient_id": case["submitter_id"],
        "vital_status": demographic.get("vital_status"),
        "days_to_death": demographic.get("days_to_death"),
        "days_to_last_follow_up": last_contact_day,
        "age": demographic.get("age_at_index"),
        "sex": demographic.get("sex_at_birth") or demographic.get("gender"),
        "stage": _get_primary_stage(diagnoses),
    }


def _get_primary_stage(diagnoses: Sequence[Mapping[str, Any]]) -> str | None:
    """Returns the stage of the primary diagnoses, else of unflagged ones. None if they conflict."""
    stages_by_flag: dict[str, set[str | None]] = {}
    for diagnosis in diagnoses:
        primary_flag = str(diagnosis.get("diagnosis_is_primary_disease")).lower()
        stages_by_flag.setdefault(primary_flag, set()).add(diagnosis.get("ajcc_pathologic_stage"))
    stages = (stages_by_flag.get("true") or stages_by_flag.get("none", set())) - {None}
    return stages.pop() if len(stages) == 1 else None


def _write_manifest(path: Path, manifest: pd.DataFrame) -> None:
    with files.write_file_atomically(path) as temporary_path:
        manifest.to_csv(temporary_path, sep="\t", index=False, lineterminator="\n")


def _read_manifest(path: Path) -> pd.DataFrame:
    try:
        manifest = pd.read_csv(path, sep="\t", dtype=str)
        return manifest[list(_MANIFEST_COLUMNS_BY_FIELD.values())].astype({"size": "int64"})
    except (KeyError, ValueError) as error:
        raise InputError(f"Cannot parse {path}: {error}. Delete it and rerun.") from error


@dataclasses.dataclass(frozen=True)
class DownloadStatus:
    output_directory: Path
    manifest: pd.DataFrame
    """Has the extra column `error`: "", "missing", or why the file failed verification."""
    is_new_manifest: bool
    """Whether this call fetched the manifest."""

    @property
    def remaining_files(self) -> pd.DataFrame:
        return self.manifest[self.manifest["error"] != ""]

    def __str__(self) -> str:
        remaining_files, directory = self.remaining_files, self.output_directory
        slide_directory = directory / "slides"
        verified_count = len(self.manifest) - len(remaining_files)
        lines = [f"{verified_count} of {len(self.manifest)} slides are downloaded and verified."]
        for row in remaining_files[remaining_files["error"] != "missing"].itertuples():
            lines.append(f"Delete {slide_directory / row.id / row.filename}: {row.error}.")
        if len(remaining_files):
            size_gb = remaining_files["size"].sum() / 1e9
            lines.append(f"Download {len(remaining_files)} ({size_gb:.1f} GB), then repeat:")
            command = ["gdc-client", "download", "-m", str(directory / "remaining.txt")]
            command += ["-d", str(slide_directory)]
        else:
            lines.append("Run the study:")
            command = ["dcmil", "run", f"--clinical={directory / 'clinical.csv'}"]
            command += [f"--slides={slide_directory}", f"--out={directory / 'study'}"]
        return "\n".join([*lines, f"  {shlex.join(command)}"])


def prepare_project(project: str, output_directory: Path, api_url: str) -> DownloadStatus:
    """Fetches the tables that `output_directory` lacks, and verifies the downloaded slides."""
    project = "TCGA-" + project.strip().upper().removeprefix("TCGA-")
    output_directory = output_directory.resolve()
    manifest_path = output_directory / "manifest.txt"
    clinical_path = output_directory / "clinical.csv"
    state = _load_state(output_directory, project)
    try:
        manifest = None if manifest_path.exists() else _fetch_manifest(api_url, project)
        clinical_table = None if clinical_path.exists() else _fetch_clinical_table(api_url, project)
    except (KeyError, TypeError) as error:
        raise InputError(f"The response of {api_url} is not in GDC format ({error!r}).") from error
    files.write_json(output_directory / "tcga.json", state)
    if clinical_table is not None:
        files.write_csv(clinical_path, clinical_table)
    if manifest is not None:
        _write_manifest(manifest_path, manifest)
    (output_directory / "slides").mkdir(exist_ok=True)  # gdc-client does not create it.
    verified_manifest = _verify_slides(output_directory, _read_manifest(manifest_path), state)
    status = DownloadStatus(output_directory, verified_manifest, manifest is not None)
    remaining_manifest = status.remaining_files.drop(columns="error")
    _write_manifest(output_directory / "remaining.txt", remaining_manifest)
    return status


def _load_state(output_directory: Path, project: str) -> dict[str, Any]:
    """Returns the content of tcga.json, after checking that the directory belongs to `project`."""
    state_path = output_directory / "tcga.json"
    if not state_path.exists():
        for name in ("manifest.txt", "remaining.txt", "clinical.csv"):
            if (path := output_directory / name).exists():
                raise InputError(f"{path} was not written by this command. Change --out.")
        return {"project": project, _VERIFIED_FILES_KEY: {}}
    state = json.loads(state_path.read_text(encoding="utf-8"))
    if state["project"] != project:
        raise InputError(
            f"{output_directory} contains {state['project']}, not {project}. Change --out."
        )
    return state


def _verify_slides(
    output_directory: Path, manifest: pd.DataFrame, state: dict[str, Any]
) -> pd.DataFrame:
    """Returns `manifest` with an `error` column, and saves each verified file to tcga.json.

    A verified file is hashed again only if its size or modification time changes.
    """
    signatures_by_id = state[_VERIFIED_FILES_KEY]

    def verify_file(row: Any) -> tuple[str, list[Any] | None]:
        path = output_directory / "slides" / row.id / row.filename
        if not path.is_file():
            return "missing", None
        size, modification_time = files.get_file_signature(path)
        if size != row.size:
            return f"{size:,} bytes, expected {row.size:,}", None
        signature = [size, modification_time, row.md5]
        if signatures_by_id.get(row.id) != signature:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
            if digest.hexdigest() != row.md5:
                return "MD5 checksum mismatch", None
        return "", signature

    rows, errors = list(manifest.itertuples()), []
    with create_progress_bar("Verifying", len(rows), "slide") as progress_bar:
        results = map_in_threads(verify_file, rows, min(get_thread_count(None), _MAX_HASH_THREADS))
        for row, (error, signature) in zip(rows, results, strict=True):
            if signatures_by_id.get(row.id) != signature:
                signatures_by_id[row.id] = signature
                files.write_json(output_directory / "tcga.json", state)
            errors.append(error)
            progress_bar.update()
    return manifest.assign(error=errors)


def main(argv: Sequence[str]) -> None:
    """Exits with status 1 if a call after the first finds missing or corrupt slides."""
    flag_values = flags.FlagValues()
    flag_values.set_gnu_getopt()
    flags.DEFINE_string("project", None, "As in COAD.", flag_values, required=True)
    flags.DEFINE_string("out", None, "Directory for this project.", flag_values, required=True)
    flags.DEFINE_string("api", API_URL, "URL of the GDC API.", flag_values)
    if {"--help", "-h"} & set(argv):
        print(__doc__, flag_values.get_help())
        return
    try:
        if positional_arguments := flag_values(argv)[1:]:
            raise InputError(f"Unexpected {positional_arguments[0]!r}. Expected --name=value.")
        api_url = flag_values.api.rstrip("/")
        if not api_url.startswith(("http://", "https://")):
            raise InputError(f"--api={flag_values.api} does not start with https:// or http://.")
        status = prepare_project(flag_values.project, Path(flag_values.out).expanduser(), api_url)
    except (InputError, flags.Error, OSError) as error:
        sys.exit(f"tcga.py: {error}")
    print(status)
    if len(status.remaining_files) and not status.is_new_manifest:
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv)
