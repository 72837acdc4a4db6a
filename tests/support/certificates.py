"""TLS certificates for 127.0.0.1."""

import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.servers import find_program

TLS_SETTINGS = {"cert_file": "cert.pem", "key_file": "key.pem"}


def create_certificate(directory, passphrase=None):
    """Write the files of TLS_SETTINGS into `directory`. Return a client context that trusts only that certificate."""
    options = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -keyout key.pem -out cert.pem"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    encryption = ["-passout", f"pass:{passphrase}"] if passphrase else ["-nodes"]
    command = [find_program("openssl"), "req", "-x509", *options.split(), *names.split(), *encryption]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return ssl.create_default_context(cafile=directory / "cert.pem")


class Certificates(NamedTuple):
    ca: Path
    certificate: Path
    key: Path


def create_certificate_chain(directory):
    """Write a CA, and a certificate that it signs for 127.0.0.1 but not for `localhost`, into `directory`."""
    paths = Certificates(directory / "ca.pem", directory / "certificate.pem", directory / "key.pem")
    ca_key = directory / "ca-key.pem"

    def run_openssl(name, certificate, key, extensions, *options):
        command = [find_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
        command += ["-out", certificate, "-keyout", key, *options, *(f"-addext={line}" for line in extensions)]
        subprocess.run(command, check=True, capture_output=True)

    run_openssl("Test CA", paths.ca, ca_key, ["keyUsage=keyCertSign"])
    extensions = ["subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"]
    run_openssl("127.0.0.1", paths.certificate, paths.key, extensions, "-CA", paths.ca, "-CAkey", ca_key)
    return paths
