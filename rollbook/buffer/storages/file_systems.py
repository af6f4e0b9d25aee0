"""Keep SQLite off network file systems, where its locks and its WAL index are not shared between machines."""

from pathlib import Path

import psutil

from rollbook.errors import ConfigError

# These are the types as the mount table names them, without any `fuse.` prefix.
NETWORK_FILE_SYSTEMS = frozenset({
    "nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "davfs", "sshfs",
    "lustre", "gpfs", "beegfs", "wekafs", "panfs", "pvfs2", "dfuse", "daos", "quobyte", "ocfs2", "gfs2",
    "ceph", "ceph-fuse", "glusterfs", "juicefs", "mfs", "lizardfs", "alluxio-fuse",
    "s3fs", "mountpoint-s3", "goofys", "geesefs", "gcsfuse", "blobfuse", "blobfuse2", "rclone",
})  # fmt: skip


def require_local(path: Path) -> None:
    """Raise ConfigError if a database file, which need not exist yet, would be on a network file system."""
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}  # A later mount wins.
    mount = next((mounts[folder] for folder in (path, *path.parents) if folder in mounts), None)
    if mount is None:
        return
    # Some FUSE clients have the bare type `fuse`, and give their name as the device.
    kind = mount.device if mount.fstype == "fuse" else mount.fstype.removeprefix("fuse.")
    if kind in NETWORK_FILE_SYSTEMS:
        raise ConfigError(
            f"The buffer {path} is on a network file system ({kind} at {mount.mountpoint}), where SQLite can lose or "
            "corrupt data. Use PostgreSQL, with buffer.url=postgresql://user@host/database. If every worker runs on "
            "this machine, buffer.url=sqlite:////a/local/disk/book.db works too."
        )
