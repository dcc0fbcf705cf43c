import pytest

from outrider.devices.cpu import memory

V1, V2 = "5:cpu,cpuacct:/other\n4:memory:/pod/job\n0::/\n", "0::/pod/job\n"


def version_1(folder, limit, used=300):
    stat = f"rss 1\nhierarchical_memory_limit {limit}\ntotal_cache 500\ntotal_rss {used}\ntotal_shmem 20\n"
    return {f"memory/{folder}/memory.stat": stat}


def version_2(folder, limit):
    return {f"{folder}/memory.stat": "anon 300\nfile 500\nshmem 20\n", f"{folder}/memory.max": f"{limit}\n"}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        (V1, version_1(".", 1000), 680),  # a container, whose own cgroup is the mount
        (V1, version_1(".", 2**63 - 4096) | version_1("pod/job", 1000), 680),
        (V1, version_1("pod", 1000, used=900) | version_1("pod/job", 1000), 80),  # a sibling uses the pod's memory
        (V1, version_1(".", 100), 0),
        (V1, version_1(".", 2**63 - 4096), 5000),
        ("0::/\n", version_2(".", 1000), 680),
        (V2, version_2("pod", 1000) | version_2("pod/job", "max"), 680),
        (V2, version_2("pod/job", "max"), 5000),
        (None, {}, 5000),
    ],
)
def test_free_memory_is_within_every_cgroups_limit(own, files, expected, tmp_path, monkeypatch):
    for name, text in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    machine = memory.psutil.virtual_memory()._replace(available=5000)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.free_bytes() == expected
