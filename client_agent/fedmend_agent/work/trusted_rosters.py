"""The roster fingerprints that the site has compared with its peers: an empty file for each."""

from pathlib import Path

from fedmend.files import write_atomically
from fedmend_agent.site_directory import SiteDirectory


def trust_roster(site_directory: SiteDirectory, fingerprint: str) -> None:
    """Record `fingerprint`, a result of `compute_fingerprint`. A running agent needs no restart."""
    path = _get_marker_path(site_directory, fingerprint)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with write_atomically(path):
        pass


def is_roster_trusted(site_directory: SiteDirectory, fingerprint: str) -> bool:
    """Return whether `trust_roster` has recorded `fingerprint`."""
    return _get_marker_path(site_directory, fingerprint).exists()


def _get_marker_path(site_directory: SiteDirectory, fingerprint: str) -> Path:
    return site_directory.path / "trusted-rosters" / fingerprint
