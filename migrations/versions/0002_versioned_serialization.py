"""Documents and count blobs now have a format version. No table changes, and old content is converted on load.

Release 0.1.1 would treat the new blobs as damaged and overwrite them. This revision makes it refuse the store.
"""

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    pass
