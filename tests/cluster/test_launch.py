"""Jobs under torchrun: restarts, and two hosts."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launch import run_torchrun

JOB = Path(__file__).with_name("job.py")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    status, output = run_torchrun(2, JOB, folder)
    assert status == 0, output
    return torch.load(folder / "weights.pt")


@pytest.mark.parametrize("group", ["ours", "own-group"])
def test_a_job_restarts_loads_and_goes_on(tmp_path, undisturbed, group, monkeypatch):
    if group == "own-group":
        monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    status, output = run_torchrun(2, "--max-restarts=3", JOB, tmp_path, group, 1, 2, 3, limit=600)
    assert status == 0 and "can hang" not in output, output
    assert len(list(tmp_path.glob("died*"))) == 3
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), undisturbed, rtol=0, atol=0)


def test_torchrun_itself_leads_to_the_warning_about_restarts(tmp_path):
    status, output = run_torchrun(2, "--max-restarts=1", JOB, tmp_path, "own-group")
    assert status == 0 and output.count("This job can hang when --max-restarts") == 1, output


# Each host is a network namespace with two interfaces, of which only one leads to the other. Their name
# stands for a loopback address, as on many real hosts.
TWO_HOSTS = """
set -e
mount -t tmpfs none /run
for host in 0 1; do ip netns add host$host; done
ip link add wire netns host0 type veth peer name wire netns host1
for host in 0 1; do
  ip -n host$host link add bridge0 type veth peer name bridge1
  ip -n host$host address add 172.1$host.0.1/24 dev bridge0
  ip -n host$host address add 10.9.0.$((host + 1))/24 dev wire
  for link in lo bridge0 bridge1 wire; do ip -n host$host link set $link up; done
done
hostname localhost
start() {
  ip netns exec host$1 timeout 300 "$PYTHON" -m torch.distributed.run --nnodes=2 --node-rank=$1 \
    --master-addr=10.9.0.1 "$JOB" "$FOLDER"
}
start 0 & first=$!
start 1 || status=1
wait $first || status=1
exit $status
"""


def run_on_two_hosts(folder, monkeypatch):
    apart = ["unshare", "--map-root-user", "--net", "--mount", "--uts"]
    probe = [*apart, "ip", "link", "add", "type", "veth"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run(probe).returncode:
        pytest.skip("this machine allows no network namespaces")
    for name, value in {"PYTHON": sys.executable, "JOB": JOB, "FOLDER": folder}.items():
        monkeypatch.setenv(name, str(value))
    job = subprocess.run([*apart, "bash", "-c", TWO_HOSTS], capture_output=True, text=True)
    return job.returncode, job.stdout + job.stderr


def test_two_hosts_find_each_other_with_no_setting(tmp_path, monkeypatch, undisturbed):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    status, output = run_on_two_hosts(tmp_path, monkeypatch)
    assert status == 0, output
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), undisturbed, rtol=0, atol=0)


def test_both_hosts_say_which_address_cannot_be_reached(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "bridge0")
    status, output = run_on_two_hosts(tmp_path, monkeypatch)
    assert status != 0
    # The two tracebacks may be printed into one another, but each message is written whole.
    assert output.count("Rank 1 on localhost cannot connect to rank 0 at 172.10.0.1") == 2, output
    assert "(from GLOO_SOCKET_IFNAME)" in output
