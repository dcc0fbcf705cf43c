"""Which device each role gets, and what it reserves."""

import dataclasses
import functools
import subprocess
import sys
import types

import pytest

from outrider import LLM, Config, ConfigError
from outrider.cluster.hardware import Node
from outrider.cluster.plan import make_plan
from outrider.devices import FAMILIES, family

CLUSTER = [
    Node({"CPU": 8}, {"pool": "cpu"}),
    Node({"CPU": 8, "QAIC": 4}, {"pool": "ai100"}),
    Node({"CPU": 8, "HPU": 2}, {"pool": "gaudi"}),
    Node({"CPU": 4, "GPU": 2}, {"pool": "gpu"}),
]
GAUDI = {"labels": {"pool": "gaudi"}}


@pytest.fixture
def plan(tiny_model):
    def make(cluster=CLUSTER, drafts=True, **options):
        speculation = {"model": tiny_model()} if drafts else {}
        return make_plan(Config.of(model=tiny_model(), speculative_config=speculation, **options), cluster)

    return make


@pytest.fixture
def cards(monkeypatch):
    """Gives this machine that many cards of each family, and none of the others."""

    def install(**counts):
        for name in FAMILIES:
            facts = {"count_cards": functools.partial(counts.get, name, 0), "find_obstacle": lambda: None}
            monkeypatch.setitem(FAMILIES, name, dataclasses.replace(FAMILIES[name], **facts))

    return install


def summary(plan):
    """The placement, then the device and the cards of the scorer and of a proposer that has its own actor."""
    config, devices = plan.config, {role.address: role.device for role in plan.roles}
    own = config.proposer.resources if config.placement == "split" else None
    return config.placement, devices["scorer/0"], config.scorer.resources, devices["proposer/0"], own


def cores(count, **others):
    return {"device_options": {"num_cores": count, **others}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("fused", "cuda", {"GPU": 1}, "cuda", None)),
        ({"cluster": CLUSTER[:1]}, ("split", "cpu", {}, "cpu", {})),
        ({"cluster": CLUSTER[:1], "device": "hpu"}, ("fused", "hpu", {"HPU": 1}, "hpu", None)),
        ({"device": "cpu"}, ("split", "cpu", {}, "cpu", {})),
        ({"drafts": False, "device": "hpu"}, ("split", "hpu", {"HPU": 1}, "cpu", {})),
        ({"placement": "split"}, ("split", "cuda", {"GPU": 1}, "cuda", {"GPU": 1})),
        ({"tensor_parallel_size": 2}, ("fused", "cuda", {"GPU": 2}, "cuda", None)),
        ({"scorer": {"max_replicas": 2}}, ("split", "cuda", {"GPU": 1}, "cuda", {"GPU": 1})),
        ({"scorer": GAUDI}, ("fused", "hpu", {"HPU": 1}, "hpu", None)),
        ({"scorer": {"num_cpus": 6}}, ("fused", "hpu", {"HPU": 1}, "hpu", None)),
        ({"proposer": GAUDI}, ("split", "cuda", {"GPU": 1}, "hpu", {"HPU": 1})),
        ({"proposer": {"resources": {"GPU": 0.25}}}, ("split", "cuda", {"GPU": 1}, "cuda", {"GPU": 0.25})),
        ({"cluster": [], "scorer": {"resources": {"HPU": 2}}}, ("fused", "hpu", {"HPU": 2}, "hpu", None)),
        ({"proposer": {"device": "hpu"}, "placement": "fused"}, ("fused", "cuda", {"GPU": 1, "HPU": 1}, "hpu", None)),
        ({"device": "qaic"}, ("fused", "qaic", {"QAIC": 1}, "qaic", None)),
        ({"device": "qaic", "scorer": cores(16)}, ("split", "qaic", {"QAIC": 1}, "qaic", {"QAIC": 1})),
        ({"device": "qaic", "scorer": cores(16), "placement": "fused"}, ("fused", "qaic", {"QAIC": 2}, "qaic", None)),
        (
            {"device": "qaic", "scorer": cores(11, num_devices=4), "proposer": cores(5)},
            ("fused", "qaic", {"QAIC": 4}, "qaic", None),
        ),
    ],
)
def test_on_a_cluster(plan, options, expected):
    assert summary(plan(**options)) == expected


def test_without_a_cluster_this_machine_decides(plan, cards):
    cards()
    assert summary(plan(None)) == ("split", "cpu", {}, "cpu", {})
    assert summary(plan(None, device="cuda")) == ("fused", "cuda", {}, "cuda", None)  # as under the interpreter
    cards(hpu=1)
    assert summary(plan(None)) == ("fused", "hpu", {"HPU": 1}, "hpu", None)
    assert summary(plan(None, placement="local")) == ("local", "hpu", {}, "hpu", None)
    with pytest.raises(ConfigError, match="need 2 HPU, and this machine has 1"):
        plan(None, placement="split")


def test_options_reach_their_own_model(plan, caplog):
    made = plan(gpu_memory_utilization=0.5, scorer={"device_options": {"a": 1}}, proposer={"device_options": {"b": 2}})
    drafter = made.roles[-1].spec.model
    share = {"gpu_memory_utilization": 0.5}
    assert made.target.device_options == {"a": 1} | share and drafter.device_options == {"b": 2} | share
    assert made.target.max_num_batched_tokens > plan(device="cpu").target.max_num_batched_tokens == 256
    assert plan(max_num_batched_tokens=7).target.max_num_batched_tokens == 7
    assert plan(device="hpu").roles[-1].spec.model.quantization is None
    assert not plan(device="cpu", gpu_memory_utilization=0.5).target.device_options and "no effect" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpu_memory_utilization": 0.5, "placement": "local"}, [0.5, 0.5]),
        ({"gpu_memory_utilization": 0.5, "placement": "split"}, [0.5, 0.9]),
        ({"scorer": {"resources": {"GPU": 0.5}}}, [0.45, 0.45]),
        ({"scorer": {"resources": {"GPU": 0.8}}, "proposer": {"resources": {"GPU": 0.2}}}, [0.72, 0.18]),
        ({"scorer": {"resources": {"GPU": 0.5}}, "gpu_memory_utilization": 0.3}, [0.3, 0.3]),
        ({"tensor_parallel_size": 2, "proposer": {"device_options": {"gpu_memory_utilization": 1}}}, [0.9, 1]),
    ],
)
def test_each_process_gets_its_share_of_a_gpus_memory(plan, options, expected):
    made = plan(**options)
    shares = [model.device_options["gpu_memory_utilization"] for model in (made.target, made.roles[-1].spec.model)]
    assert shares == pytest.approx(expected)


@pytest.mark.parametrize(("placement", "expected"), [("auto", [11, 5]), ("local", [11, 5]), ("split", [None, None])])
def test_models_on_one_ai100_split_its_cores(plan, placement, expected):
    made = plan(device="qaic", placement=placement)
    assert [model.device_options.get("num_cores") for model in (made.target, made.roles[-1].spec.model)] == expected


def test_a_drafter_on_other_hardware_overlaps(plan):
    steps = [plan(**options).roles[0].spec.steps_in_flight for options in ({"proposer": {"device": "cpu"}}, {})]
    assert steps == [2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scorer": {"resources": {"HPU": 0.5}}}, "0.5 HPU, which is reserved only whole"),
        ({"device": "qaic", "tensor_parallel_size": 2}, "qaic does not support tensor_parallel_size above 1"),
        ({"device": "qaic", "scorer": cores("all")}, "num_cores must be positive integers"),
        ({"device": "cpu", "scorer": cores(2)}, "cpu, which takes no device_options"),
        ({"sampler": cores(2)}, "only the scorer and the proposer"),
        ({"device": "tpu"}, "device: Input should be 'auto', 'cpu', 'cuda', 'hpu' or 'qaic'"),
    ],
)
def test_refusals(plan, options, message):
    with pytest.raises(ConfigError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    ("device", "package"), [("hpu", "habana_frameworks"), ("qaic", "QEfficient"), ("cuda", "triton")]
)
def test_a_device_without_its_software_is_refused_before_ray_starts(tiny_model, monkeypatch, device, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr("outrider.cluster.remote.session.acquire", pytest.fail)
    with pytest.raises(ConfigError, match=f"(?i)scorer cannot run on the device {device} here: .*{package}"):
        LLM(tiny_model(), device=device)


def test_cards_count_only_with_their_driver_their_nodes_and_their_software(tmp_path, monkeypatch):
    for path in ["accel/accel0", "accel/accel3", "accel/accel_controlD0", "qaic/bind"]:
        (tmp_path / path).mkdir(parents=True)
    for bus in range(4):
        (tmp_path / f"qaic/0000:0{bus}:00.0").mkdir()
    monkeypatch.setattr(family, "_ACCEL_NODES", tmp_path / "accel")
    monkeypatch.setattr(family, "_PCI_DRIVERS", tmp_path)
    for package in ("QEfficient", "habana_frameworks"):
        monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
    assert (FAMILIES["qaic"].count_cards(), FAMILIES["hpu"].count_cards()) == (2, 0)
    monkeypatch.setitem(sys.modules, "QEfficient", None)
    assert FAMILIES["qaic"].count_cards() == 0


def test_ray_gets_the_variable_that_it_wants_on_rocm(monkeypatch):
    from ray._private.accelerators.amd_gpu import AMDGPUAcceleratorManager

    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,6")
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in FAMILIES["cuda"].ray_environment().items():
        monkeypatch.setenv(name, value)
    assert AMDGPUAcceleratorManager.get_current_process_visible_accelerator_ids() == ["0", "1"]


def test_the_private_ray_declares_what_ray_cannot_detect(cards):
    import ray

    from outrider.cluster.ray_session import session

    cards(qaic=3)
    session.acquire(None)
    try:
        assert ray.cluster_resources()["QAIC"] == 3
    finally:
        session.release()


def test_finding_the_device_imports_no_torch(tiny_model):
    code = "import sys, outrider; from outrider.cluster.plan import make_plan;"
    code += "make_plan(outrider.Config(model=sys.argv[1])); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tiny_model()], check=True, timeout=120)
