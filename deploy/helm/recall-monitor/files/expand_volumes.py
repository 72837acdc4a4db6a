"""Sets the storage request of PersistentVolumeClaims. Arguments: SERVICE_ACCOUNT_DIRECTORY SIZE CLAIM_NAME..."""

import os
import ssl
import sys
from pathlib import Path

import httpx

account_directory, size, claim_names = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
namespace, token = ((account_directory / name).read_text().strip() for name in ("namespace", "token"))
host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
client = httpx.Client(
    base_url=httpx.URL(scheme="https", host=host, port=port, path=f"/api/v1/namespaces/{namespace}/"),
    headers={"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"},
    verify=ssl.create_default_context(cafile=account_directory / "ca.crt"),
    timeout=30,
    trust_env=False,
)
patch = {"spec": {"resources": {"requests": {"storage": size}}}}
errors = []
for claim_name in claim_names:
    response = client.patch(f"persistentvolumeclaims/{claim_name}", json=patch)
    if response.is_success:
        print(f"{claim_name} now requests {size}")
    else:
        errors.append(f"Cannot expand {claim_name} to {size}: {response.json()['message']}")
sys.exit("\n".join(errors) or 0)
