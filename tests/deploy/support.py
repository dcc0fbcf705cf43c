"""Finds the parts of rendered manifests."""


def one(manifests, kind, suffix=""):
    (found,) = (each for each in manifests if each["kind"] == kind and each["metadata"]["name"].endswith(suffix))
    return found


def cluster_spec(manifests):
    (spec,) = (each["spec"] for each in manifests if each["apiVersion"] == "ray.io/v1")
    return spec.get("rayClusterSpec", spec)


def groups(manifests):
    """The head's first."""
    spec = cluster_spec(manifests)
    return [spec["headGroupSpec"], *spec["workerGroupSpecs"]]


def pod_templates(manifests):
    others = [each["spec"]["template"] for each in manifests if each["kind"] == "Deployment"]
    others += [each["spec"]["submitterPodTemplate"] for each in manifests if each["kind"] == "RayJob"]
    return [group["template"] for group in groups(manifests)] + others


def server_container(manifests):
    return one(manifests, "Deployment")["spec"]["template"]["spec"]["containers"][0]


def config_text(manifests):
    return one(manifests, "ConfigMap", "-config")["data"]["config.yaml"]
