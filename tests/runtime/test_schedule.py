"""The scheduled RayJob in cluster/."""

import os
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.projects import ROOT

CRD_DIRECTORY_VARIABLE = "KUBERAY_CRD_DIRECTORY"  # ray-operator/config/crd/bases in a checkout of KubeRay


def read_manifests(file_name):
    return list(yaml.safe_load_all((ROOT / "cluster" / file_name).read_text()))


def forbid_unknown_fields(schema):
    """Return the CRD's schema as kubectl applies it, which rejects a field that an object does not declare."""
    if "properties" in schema:
        properties = {name: forbid_unknown_fields(child) for name, child in schema["properties"].items()}
        return {"additionalProperties": False} | schema | {"properties": properties}
    return schema | {"items": forbid_unknown_fields(schema["items"])} if "items" in schema else schema


def test_the_schedule_runs_the_rayjob_and_ends_it_before_the_next_run():
    account, job = read_manifests("rayjob.yaml")
    scheduled_account, cron_job = read_manifests("raycronjob.yaml")
    template = cron_job["spec"]["jobTemplate"]
    assert scheduled_account == account
    assert all(template[name] == job["spec"][name] for name in ("entrypoint", "rayClusterSpec"))
    minute, hour, *days = cron_job["spec"]["schedule"].split()
    assert minute.isdigit() and hour.isdigit() and days == ["*"] * 3
    assert template["activeDeadlineSeconds"] + template["ttlSecondsAfterFinished"] < 24 * 3600
    assert template["shutdownAfterJobFinishes"] and template["backoffLimit"] == 0


@pytest.mark.skipif(
    CRD_DIRECTORY_VARIABLE not in os.environ, reason=f"needs KubeRay's CRDs in {CRD_DIRECTORY_VARIABLE}"
)
@pytest.mark.parametrize("kind", ["rayjob", "raycronjob"])
def test_the_manifest_matches_the_kuberay_crd(kind):
    manifest = read_manifests(f"{kind}.yaml")[-1]
    crd = yaml.safe_load(Path(os.environ[CRD_DIRECTORY_VARIABLE], f"ray.io_{kind}s.yaml").read_text())["spec"]
    schemas = {f"{crd['group']}/{version['name']}": version["schema"] for version in crd["versions"]}
    assert manifest["kind"] == crd["names"]["kind"]
    schema = forbid_unknown_fields(schemas[manifest["apiVersion"]]["openAPIV3Schema"])
    jsonschema.validate(manifest, schema, jsonschema.Draft4Validator)
