"""What the rendered manifests must say, beyond their schemas."""

import re
import shlex

import pytest
import yaml

from outrider.cluster.private_ray import private_environment
from outrider.config import Config
from scripts.check_manifests import DEPLOY, EXAMPLES, render
from tests.deploy.support import cluster_spec, config_text, groups, one, pod_templates, server_container

RAY_NAMES = {"cpu": "CPU", "nvidia.com/gpu": "GPU", "amd.com/gpu": "GPU"}
RAY_NAMES |= {"habana.ai/gaudi": "HPU", "qualcomm.com/qaic": "QAIC"}


@pytest.fixture(scope="module", params=EXAMPLES)
def manifests(request):
    return render(request.param)


def test_the_operators_own_rules_are_kept(manifests):
    """Those of validation.go in KubeRay 1.7.0."""
    (resource,) = (each for each in manifests if each["apiVersion"] == "ray.io/v1")
    name, spec = resource["metadata"]["name"], cluster_spec(manifests)
    assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name) and len(name) <= 47
    for group in groups(manifests):
        assert not group["rayStartParams"].keys() & {"num-cpus", "num-gpus", "memory", "resources", "labels"}
        assert group.get("minReplicas", 0) <= group.get("maxReplicas", 0)
        assert group["template"]["spec"].get("restartPolicy", "Never") == "Never"
    assert spec["authOptions"] == {"mode": "token", "secretName": "outrider-ray-token"}
    assert tuple(map(int, spec["rayVersion"].split("."))) >= (2, 53)  # also what its HTTP probes need
    assert "gcsFaultToleranceOptions" not in spec
    if resource["kind"] == "RayJob":
        assert resource["spec"]["shutdownAfterJobFinishes"] and "clusterSelector" not in resource["spec"]
        assert "upgradeStrategy" not in spec


def test_ray_is_told_of_just_what_each_pod_has(manifests):
    for group in groups(manifests):
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert group["resources"] == {RAY_NAMES[name]: str(limits[name]) for name in limits.keys() - {"memory"}}


def test_every_role_fits_its_group(manifests):
    config = Config.of(**yaml.safe_load(config_text(manifests)))
    for role in (config.scheduler, config.sampler, config.scorer, config.proposer):
        (group,) = (group for group in groups(manifests) if role.labels == group["labels"])
        assert role.num_cpus <= float(group["resources"]["CPU"])


def test_no_ray_may_ask_for_metadata_or_report_usage(manifests, tmp_path):
    needed = {name: value for name, value in private_environment(tmp_path).items() if "USAGE" in name}
    assert needed and one(manifests, "ConfigMap", "-config")["data"]["ray_bootstrap_config.yaml"] == "{}"
    for template in pod_templates(manifests):
        (container,) = template["spec"]["containers"]
        env = {each["name"]: each.get("value") for each in container["env"]}
        assert needed.items() <= env.items()
        mounts = {mount["mountPath"]: mount.get("subPath") for mount in container["volumeMounts"]}
        assert mounts[f"{env['HOME']}/ray_bootstrap_config.yaml"] == "ray_bootstrap_config.yaml"


def test_every_pod_is_unprivileged_and_behind_the_network_policy(manifests):
    policy = one(manifests, "NetworkPolicy", "llm")["spec"]
    assert all(rule["from"] for rule in policy["ingress"])
    for template in pod_templates(manifests):
        assert policy["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        assert template["spec"]["securityContext"]["runAsNonRoot"]
        assert template["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"] is False


def test_every_image_has_a_dockerfile_with_the_clusters_ray(manifests):
    assert f"RAY_VERSION={cluster_spec(manifests)['rayVersion']}\n" in (DEPLOY / "docker/install.sh").read_text()
    for template in pod_templates(manifests):
        family = template["spec"]["containers"][0]["image"].rpartition("-")[2]
        assert "install.sh" in (DEPLOY / f"docker/{family}.Dockerfile").read_text()


@pytest.mark.parametrize("family", ["cpu", "nvidia", "amd", "gaudi", "ai100"])
def test_each_image_has_the_projects_python_unless_its_vendor_has_none(family):
    expected = "3.12" if family in ("gaudi", "ai100") else (DEPLOY.parent / ".python-version").read_text().strip()
    assert f"ARG PYTHON={expected}\n" in (DEPLOY / f"docker/{family}.Dockerfile").read_text()


def test_the_service_reaches_the_server_alone_and_its_keys_come_from_secrets():
    manifests = render()
    selector = one(manifests, "Service")["spec"]["selector"]
    (chosen,) = (pod for pod in pod_templates(manifests) if selector.items() <= pod["metadata"]["labels"].items())
    server = server_container(manifests)
    assert chosen["spec"]["containers"] == [server]
    secret = {each["name"] for each in server["env"] if "secretKeyRef" in each.get("valueFrom", {})}
    assert secret == {"OUTRIDER_API_KEY", "RAY_AUTH_TOKEN"}


def test_no_clients_admits_nobody():
    assert one(render(values={"networkPolicy": {"clients": []}}), "NetworkPolicy")["metadata"]["name"] == "llm"


def test_a_jobs_words_reach_it_unchanged():
    path = "/data/it's $HOME; in.jsonl"
    job = one(render("batch", {"batch": {"input": path, "flags": ["--max-tokens", 9]}}), "RayJob")
    assert shlex.split(job["spec"]["entrypoint"])[3:] == ["-i", path, "-o", "/data/out.jsonl", "--max-tokens", "9"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"release": "a" * 48}, "at most 47"),
        ({"release": "7b"}, "a letter first"),
        ({"values": {"workers": {"cpu": {"minReplicas": 9}}}}, "minReplicas above maxReplicas"),
        ({"values": {"mode": "batch"}}, "batch.input"),
        ({"values": {"mode": "train"}}, "serve or batch"),
    ],
)
def test_values_that_could_not_work_are_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        render(**options)
