"""A real Kubernetes control plane on 127.0.0.1: etcd, the API server and controllers. No kubelet runs its pods."""

import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx

from tests.support.certificates import create_certificate
from tests.support.servers import TOOLS, find_free_port, find_program, wait_until


@contextmanager
def run_control_plane(directory):
    """Yield an administrator's `client` and `kubeconfig`, and the API server's `certificate`."""

    def start_server(name, options):
        command = [
            find_program(name, TOOLS / "kubernetes/bin"),
            *(f"--{key}={value}" for key, value in options.items()),
        ]
        log_file = stack.enter_context((directory / f"{name}.log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, cwd=directory, stdout=log_file, stderr=log_file))
        stack.callback(process.kill)

    create_certificate(directory)
    certificate, kubeconfig, token = directory / "cert.pem", directory / "kubeconfig", secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    api_port = find_free_port()
    api_url, etcd_url = f"https://127.0.0.1:{api_port}", f"http://127.0.0.1:{find_free_port()}"
    cluster = {"server": api_url, "certificate-authority": str(certificate)}
    client_config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    kubeconfig.write_text(json.dumps(client_config))
    etcd_options = {
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": f"http://127.0.0.1:{find_free_port()}",
        "unsafe-no-fsync": "true",
    }
    api_options = {
        "etcd-servers": etcd_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",  # the default refuses a loopback address
        "secure-port": api_port,
        "tls-cert-file": "cert.pem",
        "tls-private-key-file": "key.pem",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": api_url,
        "service-account-key-file": "cert.pem",
        "service-account-signing-key-file": "key.pem",
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    controller_options = {
        "kubeconfig": kubeconfig,
        "controllers": "statefulset,persistentvolume-binder,serviceaccount",
        "leader-elect": "false",
        "secure-port": 0,
        "flex-volume-plugin-dir": directory,
    }
    with ExitStack() as stack:
        start_server("etcd", etcd_options)
        start_server("kube-apiserver", api_options)
        headers, trust = {"Authorization": f"Bearer {token}"}, ssl.create_default_context(cafile=certificate)
        client = httpx.Client(base_url=api_url, headers=headers, verify=trust, timeout=30, trust_env=False)
        stack.enter_context(client)
        wait_until(lambda: client.get("/readyz").is_success, timeout_seconds=120)
        start_server("kube-controller-manager", controller_options)
        yield SimpleNamespace(client=client, kubeconfig=kubeconfig, certificate=certificate)
