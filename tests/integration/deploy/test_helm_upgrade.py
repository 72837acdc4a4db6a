"""`helm upgrade` against a real Kubernetes API server."""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import ROOT
from tests.support.kubernetes import run_control_plane
from tests.support.servers import wait_until

CHART = ROOT / "deploy/helm/recall-monitor"
RELEASED_CHART = Path(__file__).with_name("recall-monitor-0.1.1.tgz")  # `helm package` of that release


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with run_control_plane(tmp_path_factory.mktemp("kubernetes")) as control_plane:
        yield control_plane


class Release:
    """A Helm release with its own namespace, StorageClass and two PersistentVolumes."""

    def __init__(self, control_plane, run_program, directory, is_expandable=True):
        self.control_plane, self.run_program, self.directory = control_plane, run_program, directory
        self.namespace = f"test-{secrets.token_hex(4)}"
        storage_class = {"provisioner": "kubernetes.io/no-provisioner", "allowVolumeExpansion": is_expandable}
        self.create_object("/apis/storage.k8s.io/v1/storageclasses", metadata={"name": self.namespace}, **storage_class)
        volume = {
            "storageClassName": self.namespace,
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "5Gi"},
            "hostPath": {"path": str(directory)},
        }
        for _ in range(2):
            self.create_object("/api/v1/persistentvolumes", metadata={"generateName": "volume-"}, spec=volume)

    def create_object(self, path, **body):
        return self.control_plane.client.post(path, json=body).raise_for_status().json()

    def list_objects(self, api, resource):
        response = self.control_plane.client.get(f"{api}/namespaces/{self.namespace}/{resource}")
        return response.raise_for_status().json()["items"]

    def upgrade_chart(self, chart, size, *options):
        target = ["--kubeconfig", self.control_plane.kubeconfig, "--namespace", self.namespace, "--create-namespace"]
        values = ["--set-string", f"persistence.size={size},persistence.storageClass={self.namespace}"]
        self.run_program("helm", "upgrade", "--install", "risk", chart, *target, *values, *options)

    def list_claims(self):
        return self.list_objects("/api/v1", "persistentvolumeclaims")

    def wait_for_bound_claims(self, claim_count):
        wait_until(lambda: [claim["status"]["phase"] for claim in self.list_claims()] == ["Bound"] * claim_count)

    def list_claim_sizes(self):
        return [claim["spec"]["resources"]["requests"]["storage"] for claim in self.list_claims()]

    def get_storage_identity(self):
        (stateful_set,), claim = self.list_objects("/apis/apps/v1", "statefulsets"), self.list_claims()[0]
        return stateful_set["metadata"]["uid"], claim["metadata"]["uid"], claim["spec"]["volumeName"]

    def list_jobs(self):
        return self.list_objects("/apis/batch/v1", "jobs")

    def run_job(self):
        """Run the Job's command in a local process, with the token and variables that a kubelet would supply."""
        (job,) = self.list_jobs()
        pod = job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        token_path = f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{pod['serviceAccountName']}/token"
        (self.directory / "token").write_text(self.create_object(token_path, spec={})["status"]["token"])
        (self.directory / "namespace").write_text(self.namespace)
        shutil.copy(self.control_plane.certificate, self.directory / "ca.crt")
        url = self.control_plane.client.base_url
        environment = os.environ | {"KUBERNETES_SERVICE_HOST": url.host, "KUBERNETES_SERVICE_PORT": str(url.port)}
        command = [sys.executable, *container["command"][1:], self.directory, *container["args"][1:]]
        return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def release(control_plane, run_program, tmp_path):
    return Release(control_plane, run_program, tmp_path)


@pytest.mark.parametrize("server_side", ["true", "false"])
@pytest.mark.parametrize("first_chart", [RELEASED_CHART, CHART], ids=["released", "current"])
def test_a_larger_size_expands_the_existing_volume_and_that_of_a_new_replica(release, first_chart, server_side):
    apply_mode = f"--server-side={server_side}"
    release.upgrade_chart(first_chart, "2Gi", apply_mode)
    release.wait_for_bound_claims(1)
    identity = release.get_storage_identity()

    release.upgrade_chart(CHART, "10Gi", apply_mode)
    assert release.run_job().returncode == 0
    assert release.list_claim_sizes() == ["10Gi"]

    release.upgrade_chart(CHART, "10Gi", apply_mode, "--set", "replicas=2")
    release.wait_for_bound_claims(2)
    assert release.run_job().returncode == 0
    assert release.list_claim_sizes() == ["10Gi", "10Gi"]

    release.upgrade_chart(CHART, "10Gi", apply_mode, "--set", "replicas=2")
    assert not release.list_jobs() and not release.list_objects("/apis/rbac.authorization.k8s.io/v1", "roles")
    assert release.get_storage_identity() == identity


def test_an_equal_or_smaller_size_leaves_the_volume_unchanged(release):
    release.upgrade_chart(RELEASED_CHART, "2Gi")
    release.wait_for_bound_claims(1)
    identity = release.get_storage_identity()
    for size in ("2Gi", "2048Mi", "2.1G", "500Mi", "2e9"):
        release.upgrade_chart(CHART, size)
        assert not release.list_jobs()
    assert (release.list_claim_sizes(), release.get_storage_identity()) == (["2Gi"], identity)


def test_a_storage_class_without_expansion_fails_only_the_job(control_plane, run_program, tmp_path):
    release = Release(control_plane, run_program, tmp_path, is_expandable=False)
    release.upgrade_chart(CHART, "2Gi")
    release.wait_for_bound_claims(1)
    release.upgrade_chart(CHART, "2.2G")
    result = release.run_job()
    assert result.returncode == 1
    assert result.stderr.startswith("Cannot expand state-risk-recall-monitor-0 to 2.2G")
    assert "must support resize" in result.stderr


def test_another_storage_class_is_refused_with_the_current_one(release):
    release.upgrade_chart(CHART, "2Gi")
    with pytest.raises(AssertionError, match=f'cannot change its class; set it back to "{release.namespace}"'):
        release.upgrade_chart(CHART, "2Gi", "--set-string", "persistence.storageClass=other")
