"""Simulates distance: two Ray nodes in network namespaces, with a delay each way on the link between them.

Needs root, vde-switch, vde-wirefilter and models that are already downloaded. From the repository's root:
    python -m benchmarks.distance --delays 0 1 5
Further arguments go to `benchmarks/cluster.py distance`.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.cluster import Cluster, wait_until

NEAR, FAR = "10.77.0.1", "10.77.0.2"


def run(command: str, launcher: tuple[str, ...] = ()) -> None:
    subprocess.run([*launcher, *command.split()], check=True)


@contextlib.contextmanager
def running(command: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command.split(), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def is_attached(tap: str) -> bool:
    return b"LOWER_UP" in subprocess.check_output(["ip", "link", "show", tap])


def measure(delay: float, arguments: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        hub = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "hub"
        far = stack.enter_context(running("unshare --net cat"))
        in_far = ("nsenter", f"--net=/proc/{far.pid}/ns/net")
        for tap in ("near", "far"):
            run(f"ip tuntap add {tap} mode tap")
            run(f"ip link set {tap} up")
        stack.enter_context(running(f"vde_switch --hub --tap near --sock {hub}"))
        wait_until(lambda: is_attached("near") and (hub / "ctl").exists(), seconds=10)
        stack.enter_context(running(f"wirefilter -v {hub}:tap://far -d {delay}"))
        wait_until(lambda: is_attached("far"), seconds=10)
        run(f"ip link set far netns {far.pid}")
        for tap, ip, launcher in (("near", NEAR, ()), ("far", FAR, in_far)):
            for command in ("link set lo up", f"link set {tap} up", f"address add {ip}/24 dev {tap}"):
                run(f"ip {command}", launcher)
        cluster = stack.enter_context(Cluster(labels={"outrider": "near"}, ip=NEAR))
        cluster.add_node(labels={"outrider": "far"}, ip=FAR, launcher=in_far)
        print(f"{delay:g} ms each way", flush=True)
        client = [sys.executable, str(Path(__file__).with_name("cluster.py")), "distance", "--address", cluster.address]
        env = cluster.env | {"HF_HUB_OFFLINE": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        subprocess.run([*client, *arguments], env=env, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 1, 5], help="milliseconds")
    parser.add_argument("--inside", type=float, help=argparse.SUPPRESS)
    args, arguments = parser.parse_known_args()
    if args.inside is not None:
        measure(args.inside, arguments)
        return
    for delay in args.delays:
        # Each in a namespace of its own, which has no way out and takes its devices with it.
        command = ["unshare", "--net", sys.executable, "-m", "benchmarks.distance", f"--inside={delay}"]
        subprocess.run([*command, *arguments], check=True)


if __name__ == "__main__":
    main()
