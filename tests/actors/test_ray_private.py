"""When one of these fails, Ray has moved something that `outrider/actors/ray_private.py` uses."""

import inspect
import os

from ray._private import node, ray_constants, services

from outrider.actors import ray_private


def test_ray_still_has_the_private_names_that_we_use():
    assert isinstance(node.Node.raylet_socket_name, property)
    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert "ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)
    ray_private.forget_auth_token()


def test_rays_processes_get_the_private_home_and_this_one_keeps_its_own(tmp_path):
    own, seen = os.environ.get("HOME"), tmp_path / "seen"
    with ray_private.starting_on_loopback(tmp_path), seen.open("w") as output:
        services.start_ray_process(["printenv", "HOME"], "raylet", fate_share=False, stdout_file=output).process.wait()
        assert os.environ.get("HOME") == own
    assert seen.read_text() == f"{tmp_path}\n"
    assert "start_ray_process(" in inspect.getsource(services.start_api_server)
