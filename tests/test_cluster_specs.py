"""Static checks of the files in cluster/. No Kubernetes or AWS cluster is started."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

import boto3
import kubernetes_validate
import pytest
import ray
import yaml
from pydantic import BaseModel, ConfigDict, field_validator
from ray.serve.schema import ServeDeploySchema
from typer.main import get_command

from stedit.cli import app
from stedit.config.loader import load_recipe
from stedit.distributed.disks import estimate_disk_requirements, find_disk_shortage
from stedit.distributed.nodes import Node, NodeResources
from stedit.distributed.placement import describe_missing_resources
from stedit.distributed.ray_patches import list_serve_deployments, validate_launcher_config
from stedit.estimation.memory import GIB, estimate_inference_memory, estimate_training_memory
from stedit.models.registry import get_model_spec
from stedit.serving.settings import ServerConfig
from stedit.storage.path import StoragePath
from tests.support import record_run

ROOT = Path(__file__).parents[1]


# KubeRay's CRDs are in no package. These are the fields of its ray.io/v1 API reference that we use;
# the pods within are checked against Kubernetes' own schemas.
class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class HeadGroup(StrictModel):
    rayStartParams: dict[str, str]
    template: dict

    @field_validator("template")
    @classmethod
    def _validate_pod(cls, template):
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "template": template}
        kubernetes_validate.validate(pod, "1.33", strict=True)
        return template


class WorkerGroup(HeadGroup):
    groupName: str
    replicas: int
    minReplicas: int
    maxReplicas: int


class RayCluster(StrictModel):
    rayVersion: Literal[ray.__version__]
    authOptions: dict[Literal["mode"], Literal["token"]]
    headGroupSpec: HeadGroup
    workerGroupSpecs: list[WorkerGroup]


class RayJob(StrictModel):
    entrypoint: str
    backoffLimit: int
    shutdownAfterJobFinishes: bool
    ttlSecondsAfterFinished: int
    rayClusterSpec: RayCluster


class RayService(StrictModel):
    serveConfigV2: str
    rayClusterConfig: RayCluster


def load_spec(name, kind):
    resource = yaml.safe_load((ROOT / "cluster/kuberay" / name).read_text())
    assert (resource["apiVersion"], resource["kind"]) == ("ray.io/v1", kind.__name__)
    assert re.fullmatch(r"[a-z][a-z-]{0,46}", resource["metadata"]["name"])
    return kind.model_validate(resource["spec"])


def test_misspelled_pod_field_fails_validation():
    pod = {"spec": {"containers": [{"name": "head", "imge": "stedit"}]}}
    with pytest.raises(Exception, match="imge"):
        HeadGroup(rayStartParams={}, template=pod)


def test_ray_cluster_has_resources_for_paper_recipe():
    data, gpu = (
        g.template["spec"]["containers"][0]
        for g in load_spec("cluster.yaml", RayCluster).workerGroupSpecs
    )
    assert "nvidia.com/gpu" not in data["resources"]["limits"]
    limits = {
        key: int(value.removesuffix("Gi")) for key, value in gpu["resources"]["limits"].items()
    }
    recipe = load_recipe("paper")
    model_spec = get_model_spec(recipe.inputs, recipe.model)
    requirements = estimate_disk_requirements(
        recipe, model_spec, StoragePath.parse("s3://bucket/run")
    )
    disk = [
        d._replace(device=0, free_bytes=limits["ephemeral-storage"] * GIB) for d in requirements
    ]
    resources = NodeResources(limits["memory"] * GIB, 80 * GIB, find_disk_shortage(disk), [])
    node = Node("id", "address", limits["cpu"], limits["nvidia.com/gpu"], resources)
    assert node.gpu_count == recipe.train.workers
    assert (
        describe_missing_resources(
            node, node.gpu_count, estimate_training_memory(model_spec, recipe.train), model_spec
        )
        is None
    )


def test_ray_job_has_valid_command_and_same_cluster_spec():
    job = load_spec("job.yaml", RayJob)
    assert job.rayClusterSpec == load_spec("cluster.yaml", RayCluster)
    _, command, *arguments = shlex.split(job.entrypoint)
    parameters = get_command(app).commands[command].make_context(command, arguments).params
    assert load_recipe(parameters["recipe"], parameters["overrides"]).train.wait_minutes > 0


@pytest.mark.parametrize("where", ["kuberay", "serve"])
def test_serve_configs_reference_valid_application(store, where):
    text = (Path(__file__).parents[1] / "serve/config.yaml").read_text()
    text = text if where == "serve" else load_spec("service.yaml", RayService).serveConfigV2
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
    record_run(store, "mine")
    service = ServerConfig.model_validate(application.args | {"store": str(store), "model": "mine"})
    deployments = list_serve_deployments(resolve_name(application.import_path)(service))
    assert service.public
    editor = next(d for d in deployments if d.name == "editor")
    overrides = application.deployments[0].ray_actor_options
    assert overrides.runtime_env == editor.ray_actor_options["runtime_env"]
    assert {d.name for d in application.deployments} <= {d.name for d in deployments}


@pytest.mark.parametrize("file_name", ["cluster.yaml", "job.yaml", "service.yaml"])
def test_token_secret_does_not_collide_with_the_documented_secret(file_name):
    """KubeRay names the token's Secret after the resource, and skips it if that name is taken."""
    text = (ROOT / "cluster/kuberay" / file_name).read_text()
    documentation = (ROOT / "docs/deployment.md").read_text()
    documented_secrets = set(re.findall(r"kubectl create secret generic (\S+)", documentation))
    assert set(re.findall(r"secretRef: \{name: (\S+)\}", text)) == documented_secrets
    assert yaml.safe_load(text)["metadata"]["name"] not in documented_secrets


@pytest.mark.parametrize("recipe_name", ["paper", "fast", "lora"])
def test_service_gpu_holds_two_models_during_a_swap(recipe_name):
    text = (ROOT / "cluster/kuberay/service.yaml").read_text()
    gpu_bytes = int(re.search(r"GPU of (\d+) GB", text)[1]) * 10**9
    recipe = load_recipe(recipe_name)
    architecture = get_model_spec(recipe.inputs, recipe.model)
    assert (
        2 * estimate_inference_memory(architecture, recipe.train.precision, on_gpu=True)
        <= gpu_bytes
    )


def test_docker_image_library_path_includes_gke_driver():
    instructions = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", " ")
    assignments = " ".join(re.findall(r"(?m)^ENV (.*)", instructions)).split()
    environment = dict(assignment.split("=", 1) for assignment in assignments)
    assert "/usr/local/nvidia/lib64" in environment.get("LD_LIBRARY_PATH", "").split(":")


def test_launcher_config_matches_ray_schema():
    config = yaml.safe_load((ROOT / "cluster/aws.yaml").read_text())
    unset = {"file_mounts": {}, "cluster_synced_files": []}  # `ray up` fills these in.
    validate_launcher_config(unset | config)
    assert all(
        "IamInstanceProfile" in node["node_config"]
        for node in config["available_node_types"].values()
    )


def test_specs_contain_no_credentials():
    for file in (ROOT / "cluster").rglob("*.yaml"):
        settings = re.sub(r"(?m)#.*", "", file.read_text())
        assert not re.search(r"TOKEN|SECRET|_KEY|PASSWORD", settings), file


def test_secret_is_passed_to_command_without_shell_expansion(s3_bucket, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    value = "a $(b) 'c'"
    boto3.client("secretsmanager").create_secret(
        Name="stedit", SecretString=json.dumps({"HF_TOKEN": value})
    )
    command = [sys.executable, ROOT / "cluster/aws_secrets.py", "stedit", "printenv", "HF_TOKEN"]
    assert subprocess.check_output(command, env=os.environ, text=True) == f"{value}\n"


def test_dockerfile_copies_match_dockerignore_allowlist_and_exist():
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    lines = re.findall(r"(?m)^COPY (.*) \S+$", (ROOT / "cluster/Dockerfile").read_text())
    copied = {name for line in lines for name in line.split()}
    assert copied == allowed and all((ROOT / name).exists() for name in copied)
